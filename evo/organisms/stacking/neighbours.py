"""A short life in a stack, with a neighbour and without, to find a leak that no rule has seen."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

import torch

from evo.organisms.interface import Life, in_train_mode
from evo.organisms.seeding import seed_globals
from evo.organisms.stacking.organism import Stacked
from evo.organisms.stacking.refusal import tensors_of
from evo.population.traits import Traits, TraitValues, founder_traits
from evo.randomness import stream
from evo.storage.weights import plain, raw_bytes

_MOST_STEPS = 8


def dependence(organism: Stacked) -> list[str]:
    """A warning, or none. Errors are left to the first birth, and what never repeats to `evoctl check`."""
    if organism._evo_stack_rows < 2:
        return []
    config, rng = organism.config, stream(organism.config.seed, "neighbour")
    own = founder_traits(config.traits, config.seed, 0)
    both = {0: {name: trait.far_from(own[name], rng) for name, trait in config.traits.items()}, 1: own}
    with suppress(Exception, SystemExit):
        beside, alone = _lived(organism, both), _lived(organism, {1: own})
        parts = [name for name in beside | alone if beside.get(name) != alone.get(name)]
        if parts and _lived(organism, both) == beside:
            return [
                f"in a stack, an individual's {parts[0]} depends on its neighbour, as some state of the "
                "first model serves all: keep what changes in training, or differs between individuals, "
                "in the batch, in parameters or in buffers, or set stack_size = 1"
            ]
    return []


def _lived(organism: Stacked, traits: Mapping[int, Traits]) -> dict[str, object]:
    """The last one's tensors and metrics, exactly. `traits` are by slot."""
    lives = list(_lives(organism, traits))
    organism.train(lives)
    model = lives[-1].model
    found: dict[str, object] = {
        name: raw_bytes(plain(tensor)).numpy().tobytes() for name, tensor in tensors_of(model).items()
    }
    seed_globals(stream(organism.config.seed, "neighbour"), organism.device)
    with torch.no_grad():
        metrics = organism.evaluate(model.eval(), lives[-1].traits)
    return found | {name: repr(torch.as_tensor(value).tolist()) for name, value in metrics.items()}


def _lives(organism: Stacked, traits: Mapping[int, Traits]) -> Iterator[Life]:
    config, device = organism.config, organism.device
    stage = None if config.development.steps else config.founders
    for slot, own in traits.items():
        seed_globals(stream(config.seed, "neighbour", 0, slot), device)
        model = in_train_mode(organism.build().to(device), organism._evo_rules)
        rates = config.learning_rates(stage, 0 if stage else 1, own)[:_MOST_STEPS]
        yield Life(model, TraitValues(own), stream(config.seed, "neighbour", 1, slot), rates, {}, slot=slot)
