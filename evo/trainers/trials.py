"""Short trials on sample lives, which are nobody's. They decide whether to stack and to compile."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from evo.config import Config
from evo.population.traits import Traits, TraitValues, founder_traits
from evo.randomness import stream
from evo.trainers.faults import is_fault_of_the_device
from evo.trainers.models import add_noise, trained_weights
from evo.trainers.process import wait_for
from evo.trainers.trainer import Life, NotCompilable, Trainer

Way = Callable[[], Trainer]
"""Returns a trainer that is set to train in one way."""

STEPS = 8
WARM_UP_STEPS = 2
"""The first step of a birth may differ from the others, as by filling a cache."""
_FOUNDERS_TRIED = 8
_TIMED_STEPS = 10
_COMPARED_WEIGHTS = 4096
"""How many weights of each tensor are compared, at most."""
_JITTER = 2**-8
"""The relative rounding error of bfloat16."""

_LEAST_PLANNED_STEPS = 1000
"""Steps that are slow enough to repay compiling in fewer are bound by arithmetic, and gain little by it."""
_COMPILE_SECONDS, _COMPILE_SECONDS_A_TENSOR = 30.0, 0.05
"""An estimate. On an H100's host, a ResNet-18 took 34 s and a GPT of 124M 31 s."""
_MOST_SAVED = 2 / 3
"""The share of a step's time that compiling can be hoped to save, as it does for that ResNet."""
_LEAST_SPEED_UP = 1.1


def sample_life(trainer: Trainer, traits: Traits, steps: int = STEPS, slot: int = 0) -> Life:
    """Return a life with a new model, which is the same on every worker. It takes the memory of its slot."""
    config = trainer.organism.config
    steps = min(steps, max(config.most_steps, 1))
    rates = np.full(steps, float(traits.get("lr", config.development.lr)))
    life = Life(None, TraitValues(traits), stream(config.seed, "trial train", 0, slot), rates, {}, slot=slot)
    trainer.build(life, slot, stream(config.seed, "trial build", 0, slot), share=config.starts_as_built)
    return life


def founders_traits(config: Config) -> Iterator[Traits]:
    for slot in range(min(config.population.size, _FOUNDERS_TRIED)):
        yield TraitValues(founder_traits(config.traits, config.seed, slot))


def trains_soundly(trainer: Trainer, traits: Traits) -> bool:
    """Return whether the plain loop takes a few steps with these traits, without an error or a NaN."""
    try:
        return bool(_update(trainer.alone, traits).isfinite().all())
    except (Exception, SystemExit) as error:
        if is_fault_of_the_device(error):
            raise
        return False


def first_sound_traits(trainer: Trainer, *, backwards: bool = False) -> Traits:
    for traits in list(founders_traits(trainer.organism.config))[:: -1 if backwards else 1]:
        if trains_soundly(trainer, traits):
            return traits
    raise NotCompilable("none of the first founders gets through a few steps")


def agree(reference: Way, candidate: Way, traits: Traits) -> bool:
    """Return whether two ways of training change a model alike.

    They round differently and draw other dropout masks. So the gap between them is set against that between
    the reference and itself, from weights that are off by a rounding error and with other masks.
    """
    expected = _update(reference(), traits)
    gap = (_update(candidate(), traits) - expected).norm()
    noise = max(float((_update(reference(), traits, jitter) - expected).norm()) for jitter in (1, 2))
    return bool(gap <= 3 * noise + 1e-3 * expected.norm())


def step_seconds(trainer: Trainer, traits: Traits, lives: int = 1) -> float:
    """Return the time of one step of this many lives: the best of three short births."""
    best, device = math.inf, trainer.organism.device
    for _ in range(3):
        group = [sample_life(trainer, traits, _TIMED_STEPS, slot) for slot in range(lives)]
        wait_for(device)
        started = time.perf_counter()
        trainer.train(group)
        wait_for(device)
        best = min(best, (time.perf_counter() - started) / len(group[0].learning_rates))
    return best


def try_compiling(trainer: Trainer, planned_steps: int, *, must_repay: bool) -> None:
    """Raise NotCompilable unless compiled training is right and, with `must_repay`, saves time in all.

    `planned_steps` is summed over all births. The number of workers is left out, as it must change no row.
    """
    if trainer.cannot_compile:
        raise NotCompilable(trainer.cannot_compile)
    planned_steps //= trainer.rows or 1
    too_short = NotCompilable("it is too short to repay that")
    if must_repay and planned_steps < _LEAST_PLANNED_STEPS:
        raise too_short

    def way(is_compiled: bool) -> Trainer:
        trainer.set_compiled(is_compiled)
        return trainer

    # The warm-up has the first traits. Other traits show whether its graphs serve other individuals too.
    traits = first_sound_traits(way(False), backwards=True)
    eager = step_seconds(way(False), traits) if must_repay else math.inf
    tensors = len(list(sample_life(trainer.alone, traits).model.parameters()))
    cost = _COMPILE_SECONDS + tensors * _COMPILE_SECONDS_A_TENSOR
    if must_repay and planned_steps * eager * _MOST_SAVED < cost:
        raise too_short

    trainer.set_compiled(True)
    if not agree(partial(way, False), partial(way, True), traits):
        raise NotCompilable("a trial gave other weights than the plain loop")
    if must_repay:
        compiled = step_seconds(way(True), traits)
        if eager < _LEAST_SPEED_UP * compiled or planned_steps * (eager - compiled) < cost:
            raise NotCompilable(f"a step would take {compiled * 1e3:.3g} ms in place of {eager * 1e3:.3g} ms")


def _update(trainer: Trainer, traits: Traits, jitter: int = 0) -> torch.Tensor:
    """Return how a few steps change some of a sample's weights. Each `jitter` above 0 is a new draw."""
    life = sample_life(trainer, traits)
    life.generation = jitter  # The global generators are seeded from it.
    with trainer.module(life) as model:
        names = [
            name for name, weight in model.named_parameters() if weight.requires_grad and not is_lazy(weight)
        ]
        if jitter:
            add_noise(trained_weights(model), _JITTER, jitter, trainer.organism.device, is_relative=True)
        before = _some_weights(model, names)
    trainer.train([life])
    with trainer.module(life) as model:
        return _some_weights(model, names) - before


def _some_weights(model: torch.nn.Module, names: list[str]) -> torch.Tensor:
    weights = (model.get_parameter(name).detach().flatten() for name in names)
    parts = (weight[:: -(-len(weight) // _COMPARED_WEIGHTS)] for weight in weights if len(weight))
    return torch.cat([torch.zeros(0, device="cpu"), *(part.real.float().cpu() for part in parts)])
