"""A short life in a stack, with a neighbour and without, to find a leak that no rule has seen."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from evo.engine.measuring import measure
from evo.organisms.interface import Life, in_train_mode
from evo.organisms.seeding import seed_globals
from evo.organisms.stacking.organism import Stacked
from evo.organisms.stacking.refusal import tensors_of
from evo.organisms.stacking.repeating import Trust
from evo.population.traits import Traits, TraitValues, founder_traits
from evo.randomness import stream
from evo.storage.weights import bits_of

_MOST_STEPS = 8


def dependence(organism: Stacked) -> list[str]:
    """A warning, or none. Errors are left to the first birth, and what never repeats to `evoctl check`."""
    config, rng = organism.config, stream(organism.config.seed, "neighbour")
    if organism._evo_stack_rows < 2 or not (config.development.steps or config.founders.steps):
        return []
    own = founder_traits(config.traits, config.seed, 0)
    both = {0: {name: trait.far_from(own[name], rng) for name, trait in config.traits.items()}, 1: own}
    with suppress(Exception, SystemExit), _aside(organism):
        beside, alone = _lived(organism, both), _lived(organism, {1: own})
        again = beside if beside == alone else _lived(organism, both)
        for name, value in beside.items():
            if again.get(name) == value != alone.get(name):
                return [
                    f"in a stack, an individual's {name} depends on its neighbour, as some state of the "
                    "first model serves all: keep what changes in training, or differs between individuals, "
                    "in the batch, in parameters or in buffers, or set stack_size = 1"
                ]
    return []


@contextmanager
def _aside(organism: Stacked) -> Iterator[None]:
    """The neighbour is nobody of the run's, so its warnings and its recorded steps do not count."""
    trust, organism._evo_trust = organism._evo_trust, Trust(is_broken=True)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        organism._evo_trust = trust


def _lived(organism: Stacked, traits: Mapping[int, Traits]) -> dict[str, object]:
    """The last one's tensors and metrics, exactly. `traits` are by slot."""
    lives = list(_lives(organism, traits))
    organism.train(lives)
    model, found = lives[-1].model, dict[str, object]()
    found |= {name: bits_of(own) for name, own in tensors_of(model).items()}
    # With a birth's random numbers, as the organism may draw its test set at its first use.
    metrics = measure(organism, model, lives[-1].traits).metrics
    return found | {name: repr(value) for name, value in metrics.items()}


def _lives(organism: Stacked, traits: Mapping[int, Traits]) -> Iterator[Life]:
    config, device = organism.config, organism.device
    stage = None if config.development.steps else config.founders
    for slot, own in traits.items():
        seed_globals(stream(config.seed, "neighbour", 0, slot), device)
        model = in_train_mode(organism.build().to(device), organism._evo_rules)
        rates = config.learning_rates(stage, 0 if stage else 1, own)[:_MOST_STEPS]
        yield Life(model, TraitValues(own), stream(config.seed, "neighbour", 1, slot), rates, {}, slot=slot)
