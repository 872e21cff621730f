"""The steps of a birth: inherit, train, mutate, evaluate. `steps_of` says which of them a birth takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from evo.config import Config
from evo.engine import donors, noise
from evo.engine.births import Birth, Description, Measurement
from evo.engine.inspection import inspect_organism
from evo.engine.measuring import calibrated_tau, evaluate_stack, measure
from evo.engine.work import Work
from evo.errors import RunFailed
from evo.organisms.interface import Life, in_train_mode
from evo.organisms.seeding import seed_globals
from evo.population.traits import TraitValues
from evo.randomness import stream
from evo.storage.record import GenerationSettings
from evo.storage.run import starting_weights

Step = Callable[[Work], None]

_UNUSED = np.random.default_rng(0)
"""For a life without steps, which no organism gets."""


@dataclass(frozen=True)
class Steps:
    """A birth takes these alone. Between them it trains, perhaps in a stack with others."""

    before_training: Sequence[Step]
    after_training: Sequence[Step]
    trains: bool = True

    def between_evaluations(self) -> list[list[Step]]:
        """`after_training`, cut before each evaluation."""
        parts: list[list[Step]] = [[]]
        for step in self.after_training:
            parts += [[]] if step is evaluate else []
            parts[-1].append(step)
        return parts


def steps_of(birth: Birth, settings: GenerationSettings) -> Steps:
    config = settings.config
    if birth.role == "inspection":
        mating = config.reproduction
        blends = mating.parents > 1 and mating.rate and mating.method in ("average", "slerp", "crossover")
        return Steps([inspect, donors.warn_of_strangers] if blends else [inspect], [], trains=False)
    if birth.is_measured:
        return Steps([copy_parent], [], trains=False)
    before = [build, *_inheritance(birth, config), *_donation(birth, config), move_to_device]
    if birth.role == "winning":
        return Steps(before, [answer], trains=False)
    if birth.role == "calibration":
        return Steps([*before, confine_to_first_world], [calibrate])
    if birth.role == "base":
        return Steps(before, [take_checkpoint, share_all_frozen])
    if birth.role == "founder" and config.founders.one_world:
        before.append(confine_to_dealt_world)

    mutates = birth.role == "child" and config.mutation.weight_sigma > 0
    after: list[Step] = [evaluate, keep_as_before_mutation] if config.evaluation.before_mutation else []
    if mutates:
        after.append(add_noise)
    if mutates or not after:
        after.append(evaluate)
    return Steps(before, [*after, take_checkpoint])


def _inheritance(birth: Birth, config: Config) -> list[Step]:
    """The step that gives a birth its whole state, unless it keeps what `build` gives."""
    if birth.parent:
        return [inherit_from_parent]
    if birth.role == "founder" and config.founders.checkpoints:
        return [start_from_checkpoint]
    return [inherit_from_base] if config.population.inherit == "base" and birth.role != "base" else []


def _donation(birth: Birth, config: Config) -> list[Step]:
    giving = donors.take_teachers if config.reproduction.method == "distil" else donors.merge_with_donors
    return [*([giving] if birth.donors else []), *([donors.take_speaker] if birth.speakers else [])]


def inspect(work: Work) -> None:
    """Errors of the organism's are left to the first birth."""
    organism, config = work.organism, work.organism.config
    # Where the founders share what `build` gives, it is stored here, and not by every worker at once.
    given = bool(config.founders.checkpoints) or config.population.inherit == "base"
    work.description = Description(organism.stack_size, organism._evo_stack_rows)
    try:
        module = work.builder.new(work.stream("build"), work.birth.traits, share=not given).module
        module.state_dict()
    except RunFailed:
        raise
    except (Exception, SystemExit):
        return
    work.warnings += inspect_organism(organism, module, work.birth.traits, work.settings.rules)
    own, shared = work.builder.sizes(module, all_shared=given)
    if config.optimizer.inherit:  # As for Adam.
        own += 2 * sum(p.nbytes for p in module.parameters() if p.requires_grad and not is_lazy(p))
    work.description = replace(
        work.description, own_bytes=own, shared_bytes=shared, has_answers=organism._evo_has_answers(config)
    )


def copy_parent(work: Work) -> None:
    assert work.birth.parent is not None
    work.checkpoint = work.source(work.birth.parent).unmapped()
    work.measurement = Measurement({}, scores=work.checkpoint.scores)


def build(work: Work) -> None:
    """Makes the life: a new model, and the learning rates of the birth's role. An elite has none."""
    birth, config = work.birth, work.organism.config
    if _inheritance(birth, config):
        work.model = work.builder.blank(partial(work.stream, "build"), birth.traits)
    else:  # What is frozen in the base model is shared once that is trained.
        work.model = work.builder.new(work.stream("build"), birth.traits, share=birth.is_individual)
    stage = {"base": config.base, "calibration": config.founders, "founder": config.founders}
    rates = config.learning_rates(stage.get(birth.role), birth.generation, birth.traits)
    rates = rates[:0] if birth.role == "elite" else rates
    work.life = Life(
        model=work.model.module,
        traits=TraitValues(birth.traits),
        rng=work.stream("train") if len(rates) else _UNUSED,
        learning_rates=rates,
        optimizer_state={},
        generation=birth.generation,
        slot=birth.slot,
    )


def inherit_from_parent(work: Work) -> None:
    assert work.birth.parent is not None
    parent = work.source(work.birth.parent)
    with work.storing:
        work.builder.load(work.model, parent)
        if work.organism.config.optimizer.inherit:
            work.life.optimizer_state = work.builder.optimizer_state(work.model, parent)


def inherit_from_base(work: Work) -> None:
    with work.storing:
        work.builder.load(work.model, work.checkpoints.named(work.settings.base))


def start_from_checkpoint(work: Work) -> None:
    with work.storing:
        name = starting_weights(work.settings.config, work.birth.slot)
        work.builder.load(work.model, work.checkpoints.named(name, needed_until=0))


def move_to_device(work: Work) -> None:
    module, state, device = work.life.model, work.model.state, work.organism.device
    is_there = state and device.type == "cpu" and all(tensor.is_cpu for tensor in state.values())
    work.life.model = in_train_mode(module if is_there else module.to(device), work.settings.rules)


def confine_to_first_world(work: Work) -> None:
    _confine(work, work.organism.worlds[0])


def confine_to_dealt_world(work: Work) -> None:
    """Worlds are dealt in shuffled rounds, as independent draws can leave one out or double its share."""
    worlds = work.organism.training_worlds
    deal, place = divmod(work.birth.slot, len(worlds))
    order = stream(work.organism.config.seed, "worlds", 0, deal).permutation(len(worlds))
    _confine(work, worlds[order[place]])


def _confine(work: Work, chosen: str) -> None:
    shares = {f"share_{world}": float(world == chosen) for world in work.organism.worlds}
    work.life.traits = TraitValues({**work.life.traits, **shares})


def train(stack: Sequence[Work]) -> None:
    """Trains the lives in one call of their organism. All have the same number of steps."""
    first = stack[0]
    seed_globals(first.stream("dropout"), first.organism.device)
    first.organism.train([work.life for work in stack])
    for work in stack:
        work.warnings += work.life.warnings
        work.life.teachers, work.life.speaker = (), None
    if first.organism.device.type == "cuda":
        torch.cuda.synchronize()


def add_noise(work: Work) -> None:
    """It is drawn on the CPU, so that it is the same on every device. Frozen parameters get none."""
    sigma, rng = work.organism.config.mutation.weight_sigma, work.stream("noise")
    noise.add([p for p in work.life.model.parameters() if p.requires_grad and not is_lazy(p)], sigma, rng)


def evaluate(work: Work) -> None:
    birth = work.birth
    work.measurement = measure(
        work.organism, work.life.model, TraitValues(birth.traits), birth.generation, work.reported
    )


def evaluate_together(stack: Sequence[Work]) -> None:
    """The part of `evaluate` that a stack does as one."""
    models = {work.birth.slot: work.life.model for work in stack}
    for work, reported in zip(
        stack, evaluate_stack(stack[0].organism, models, stack[0].birth.generation), strict=True
    ):
        work.reported = reported


def keep_as_before_mutation(work: Work) -> None:
    work.before_mutation = work.measurement


def calibrate(work: Work) -> None:
    work.measurement = Measurement({"tau": calibrated_tau(work.organism, work.life.model)})


def answer(work: Work) -> None:
    with torch.no_grad():
        work.answers = work.organism._evo_answers(work.life.model.eval())


def take_checkpoint(work: Work) -> None:
    inherited = work.life.optimizer_state if work.organism.config.optimizer.inherit else {}
    with work.storing:
        work.checkpoint = work.builder.checkpoint(
            work.model, work.life.model, inherited, work.measurement.scores
        )


def share_all_frozen(work: Work) -> None:
    assert work.checkpoint is not None
    work.checkpoint = work.builder.sharing_all(work.checkpoint)
