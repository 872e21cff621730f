"""Settings that are valid, but do nothing or harm. Each gets one warning that names the remedy."""

import math
import re
from collections.abc import Iterator
from operator import attrgetter

from evo.config import Config, EarlyStage
from evo.population import eras

_LOWER_IS_BETTER = re.compile(r"(^|_)(loss|error|perplexity|nll|mse|rmse|mae)($|_)")
_HIGHER_IS_BETTER = re.compile(r"(^|_)(accuracy|acc|f1|auc|reward|exact_match)($|_)")
_DEFAULT = Config()


def config_warnings(config: Config) -> list[str]:
    configs = config.in_all_eras
    idle = [message for message in _ignored(configs[0]) if all(message in _ignored(own) for own in configs)]
    idle += [
        f"{message}, in era {eras.number(config.eras, era.start)}"
        for era in config.eras
        for message in _ignored(config.at(era.start))
        if message.partition(" ")[0] in era.set and message not in idle
    ]
    harmful = [m for own in configs for m in (*_schedules(own), *_selection(own), *_traits(own))]
    starts = [era.start for era in config.eras if era.start > config.generations]
    late = [
        f"the era from generation {start} has no effect within generations = {config.generations}"
        + (", and nor have the later ones" if starts[1:] else "")
        for start in starts[:1]
    ]
    return list(dict.fromkeys([*idle, *harmful, *late]))


def _ignored(config: Config) -> Iterator[str]:
    chosen, mating, inherit = config.selection, config.reproduction, config.population.inherit
    is_exponential = chosen.scheme == "wright-fisher" and chosen.form == "exponential"
    is_built_in = ":" not in config.organism and config.organism != "command"
    replaced = "as the trait {} replaces it".format
    # Each row: keys, whether they are without effect, and why.
    rows = [
        (
            ["selection.strength"],
            not is_exponential and chosen.strength != 0,
            "outside exponential wright-fisher",
        ),
        (["selection.effective_share"], not chosen.sets_its_strength, 'without selection.strength = "auto"'),
        (["es.step"], chosen.scheme != "es", 'without selection.scheme = "es"'),
        (
            ["founders.shared_weights"],
            not config.starts_as_built,
            "as the founders start from stored weights",
        ),
        (["selection.ceiling"], chosen.form != "linear", 'without selection.form = "linear"'),
        (
            ["selection.tournament_size"],
            not chosen.has_tournaments,
            'without selection.scheme = "tournament"',
        ),
        (["selection.sharing_strength"], not chosen.sharing, "without selection.sharing"),
        (
            ["selection.objectives"],
            chosen.scheme != "pareto" and not chosen.is_off,
            'on selection without selection.scheme = "pareto"',
        ),
        (
            [f"reproduction.{key}" for key in ("rate", "method", "mate")],
            mating.parents == 1,
            "without reproduction.parents of 2 or more",
        ),
        (["reproduction.imitation"], mating.method != "distil", 'without reproduction.method = "distil"'),
        (
            ["reproduction.parents"],
            mating.method == "distil" and not config.development.steps,
            'with reproduction.method = "distil" and no development.steps',
        ),
        (
            ["population.migration.every", "population.migration.count"],
            config.population.islands == 1,
            "without population.islands",
        ),
        (
            ["population.migration.count"],
            config.population.islands > 1 and not config.population.migration.every,
            "without population.migration.every",
        ),
        (["selection.fraction"], chosen.scheme != "truncation", 'without selection.scheme = "truncation"'),
        (["development.lr", "founders.lr", "base.lr"], "lr" in config.traits, replaced("lr")),
        (["optimizer.weight_decay"], "weight_decay" in config.traits, replaced("weight_decay")),
        (
            [f"base.{key}" for key in type(config.base).model_fields],
            inherit != "base",
            'without population.inherit = "base"',
        ),
        (["stopping.min_delta"], config.stopping.patience is None, "without stopping.patience"),
        (
            ["evaluation.resample"],
            is_built_in and config.evaluation.sequences is None,
            "on the cases without evaluation.sequences, as each generation then gets them all",
        ),
        (["development.sampled_share"], not config.development.steps, "without development.steps"),
        (["ecology.tau"], not config.ecology.measure, "without ecology.measure"),
        (
            ["development.schedule_over"],
            # A user's organism may have a scheduler of its own.
            is_built_in and config.development.schedule == "constant" and not config.development.warmup,
            "with a constant schedule and no warm-up",
        ),
    ]
    for keys, is_idle, why in rows:
        for key in keys if is_idle else ():
            if attrgetter(key)(config) != attrgetter(key)(_DEFAULT):
                yield f"{key} has no effect {why}"
    if starts := len(config.founders.checkpoints):
        if starts > config.population.size:
            yield f"founders.checkpoints has {starts} entries, of which population.size takes the first alone"
        if inherit != "weights" and config.generations:
            yield f'with population.inherit = "{inherit}", no child gets the weights of founders.checkpoints'


def _schedules(config: Config) -> Iterator[str]:
    stages: dict[str, EarlyStage | None] = {"development": None} if config.generations else {}
    stages["founders"] = config.founders
    if config.population.inherit == "base":
        stages["base"] = config.base
    said = set()
    for name, stage in stages.items():
        training, span = config.training_in(stage), config.schedule_span(stage, 1)[1]
        if config.warms_up_once and name != "base" and (stage is None or stage.warmup is None):
            span = config.steps_of_a_line
        key = f"{name if stage and stage.warmup is not None else 'development'}.warmup"
        if training.steps and training.warmup > span and key not in said:
            said.add(key)
            remedy = "shorten it"
            if name != "base" and config.development.schedule_over == "birth" and not config.warms_up_once:
                remedy += ', or warm up once with development.schedule_over = "run"'
            yield (
                f"{key} = {training.warmup} is longer than the {span} steps of its schedule, so the rate "
                f"never passes {span / training.warmup:.0%} of its value: {remedy}"
            )
    if config.total_shapes_rates and config.population.inherit != "weights":
        yield 'development.schedule_over = "run" lowers the rate of children that start afresh: use "birth"'


def _selection(config: Config) -> Iterator[str]:
    chosen = config.selection
    by_the_risk_alone = len(chosen.metric_weights) == 1 and chosen.scheme != "pareto"
    for name, weight in chosen.metric_weights.items() if by_the_risk_alone else ():
        lower, higher = (bool(words.search(name.lower())) for words in (_LOWER_IS_BETTER, _HIGHER_IS_BETTER))
        if chosen.maximize and weight < 0 and lower and not higher:
            yield f"selection.maximize selects the highest {name}: name the metric in selection.risk"
        if not chosen.maximize and weight > 0 and higher and not lower:
            yield f"selection favours the lowest {name}: set selection.maximize = true for the highest"
    if chosen.elites * config.population.islands == config.population.size and config.generations:
        yield "selection.elites is the whole population, so nobody trains after the founders"
    if chosen.strength == 0 and config.reproduction.parents > 1 and config.reproduction.mate != "fitness":
        yield f'reproduction.mate = "{config.reproduction.mate}" selects donors even at a strength of 0'
    if chosen.has_tournaments and chosen.tournament_size == 1:
        yield "selection.tournament_size = 1 is pure drift"


def _traits(config: Config) -> Iterator[str]:
    for name, trait in config.traits.items():
        if trait.resample:
            continue
        if trait.kind == "integer" and trait.sigma:
            chance = math.erfc(0.5 / trait.sigma / math.sqrt(2))
            if chance < 0.1:
                yield (
                    f"traits.{name}.sigma = {trait.sigma:g} changes a whole number in only {chance:.1%} of "
                    "children: raise it to 0.5 or more"
                )
        if trait.kind == "linear" and trait.factors and 0 in (trait.initial, *(trait.grid or ())):
            yield f"traits.{name} starts at 0, which its factors never change: give it sigma or resample"
