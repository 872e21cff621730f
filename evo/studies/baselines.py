"""The learning rates of random search.

Evolution can lower a rate as it goes. A baseline whose rates stay constant cannot, and so flatters it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from evo.config import Config
from evo.organisms import loading
from evo.organisms.blame import blaming
from evo.organisms.built_in import BuiltIn
from evo.organisms.interface import Organism
from evo.organisms.loops.organism import LoopOrganism
from evo.population.traits import TraitValues, founder_traits
from evo.runs.create import prepared_anew
from evo.runs.definition import Definition
from evo.storage.run import StoredRun
from evo.studies.conditions import SCHEDULING


def with_cosine(
    name: str, settings: Mapping[str, Any], definition: Definition, siblings: Sequence[StoredRun]
) -> tuple[str, dict[str, Any]]:
    """Return a baseline's name and settings, under one cosine over the run if it has no schedule."""
    config = definition.config
    earlier = [run.config for run in siblings if run.path.name.startswith(f"{name}seed-")]
    # A study that began with constant rates goes on with them.
    if not (earlier[0].total_shapes_rates if earlier else True) or not _has_constant_rates(definition):
        return name, dict(settings)
    if earlier and earlier[0].generations < config.generations:
        name = f"{name}generations-{config.generations}_"  # A cosine that has run out cannot be extended.
    cosine = {"development.schedule": "cosine", "development.schedule_over": "run"}
    # The founders stay those of the evolved twin.
    return name, {**settings, **cosine, "founders.schedule": config.founders.schedule or "constant"}


def _has_constant_rates(definition: Definition) -> bool:
    config = definition.config
    if any(key in SCHEDULING for era in config.eras for key in era.set):
        return False
    is_plain = all(map(_trains_on_without_schedule, config.in_all_eras))
    return is_plain and not issubclass(definition.organism, LoopOrganism) and not _has_scheduler(definition)


def _trains_on_without_schedule(config: Config) -> bool:
    training = config.development
    is_constant = training.schedule == "constant" and training.lr_decay == 1
    goes_on = config.population.inherit == "weights" and training.steps > 0 and config.generations > 0
    return goes_on and is_constant and not training.sets("schedule_over")


def _has_scheduler(definition: Definition) -> bool:
    """Return whether the organism's own `optimizer` gives one, which only calling it can show."""
    kind, config = definition.organism, definition.config
    if issubclass(kind, BuiltIn) or kind.optimizer is Organism.optimizer:
        return False
    traits = TraitValues(founder_traits(config.traits, config.seed, 0))
    with (
        prepared_anew(kind, config, definition.secrets) as organism,
        blaming("the optimiser cannot be made", definition.code_root),
    ):
        return isinstance(organism.optimizer(loading.build_model(organism, traits), traits), tuple | list)
