"""One individual's training, and the functions by which a user's code reaches it from anywhere."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from evo.config import EarlyStage
from evo.population.traits import Traits
from evo.trainers.curves import Curves
from evo.trainers.faults import OnBehalfOf, Unstackable


@dataclass
class Life:
    """One individual's training, as `Organism.train` gets it."""

    model: Any
    traits: Traits
    rng: np.random.Generator
    learning_rates: NDArray[np.float64]
    """The learning rate of each step."""
    optimizer_state: dict[str, Any]
    """The parent's state under `optimizer.inherit`, else empty. Training leaves the child's state here.

    It may hold what `evo.HandedOn` may, as an optimiser's `state_dict` does.
    """
    warnings: list[str] = field(default_factory=list)
    """Training may add warnings. The run's user sees each distinct one once."""
    teachers: Sequence[Any] = ()
    """With `reproduction.method = "distil"`: the donors' models, frozen and in eval mode."""
    speaker: Any = None
    """With `development.sampled_share`: the model whose text this life trains on, frozen and in eval mode."""
    generation: int = 0
    slot: int = 0
    stage: EarlyStage | None = None
    """The config's `founders` or `base` for such a life, and None for a child."""
    scheduler_steps: int = 0
    """How many steps the scheduler that `Organism.optimizer` returns has taken along this life's line."""
    took_default_loop: bool = False
    """Whether `Organism.train` has trained it, which follows all of the config's keys."""
    steps_before: int = 0
    """How many steps the generations before this one have had, if it inherits weights."""
    steps_taken: int = 0
    """How often `after_step` has been called."""
    step_hooks: list[Callable[[], None]] = field(default_factory=list)
    curves: Curves = field(default_factory=Curves)
    last_weights: dict[str, Tensor] = field(default_factory=dict)
    """While the model has a birth's mean weights: those that training goes on from."""

    def after_step(self) -> None:
        """A loop calls this after each step, so that weights are averaged and points get their steps."""
        self.steps_taken += 1
        for hook in self.step_hooks:
            hook()

    def log(self, **numbers: Any) -> None:
        """Record a point of each of these curves. A tensor is not read before the birth's end."""
        self.curves.add(self.steps_taken, numbers)


class _Group:
    """The lives whose code may be running. It is the process's, so that a user's threads see it too."""

    lives: dict[int, Life] = {}  # noqa: RUF012
    is_stacked = False


@contextmanager
def under_way(lives: Sequence[Life]) -> Iterator[None]:
    before, _Group.lives = _Group.lives, {life.slot: life for life in lives}
    try:
        yield
    finally:
        _Group.lives = before


@contextmanager
def for_all_rows() -> Iterator[None]:
    """Enter this around a user's code that runs once for all rows of a stack."""
    _Group.is_stacked = True
    try:
        yield
    finally:
        _Group.is_stacked = False


def log(**numbers: Any) -> None:
    """Record a point of each of these curves, from anywhere in a birth. Outside one, it does nothing."""
    if life := _current("log"):
        life.log(**numbers)


def step() -> int:
    """Return the number of the step that is being taken, from 0 at a founder's first."""
    life = _current("step")
    return life.steps_before + life.steps_taken if life else 0


def _current(function: str) -> Life | None:
    if _Group.is_stacked:
        raise Unstackable(f"it calls evo.{function}() for all rows at once")
    lives, slot = _Group.lives, OnBehalfOf.slot
    if len(lives) > 1 and slot not in lives:
        raise TypeError(
            f"evo.{function}() cannot tell which of several lives it is for: use the life's members"
        )
    return lives[slot] if slot in lives else next(iter(lives.values()), None)
