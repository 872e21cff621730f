"""The base class for a training loop of one's own."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch

from evo import settings
from evo.population.traits import Traits


class Trainable:
    """Subclass this with `setup`, `step`, `save` and `load`.

    Each birth has an instance of its own. It is set up, loads its parent's folder if it has a parent, takes
    `development.steps` steps, and saves the folder that its children will load. The global generators of
    torch, NumPy and Python are seeded from `seed` before `setup`. Before `load` they are set to go on from
    the parent's, if the child has its parent's slot, and are otherwise seeded anew.

    The attributes below are there from `__init__` on, which takes no arguments.
    """

    Settings: ClassVar[type[settings.Settings]] = settings.Settings
    """Validates the config's `[task]` table."""
    training_settings: ClassVar[frozenset[str]] = frozenset()
    """The keys of `[task]` that change neither the data, the model nor the metrics: a run may alter them."""

    settings: Any
    """What `Settings` makes of `[task]`."""
    device: torch.device
    seed: int
    """This birth's own, below 2**31."""
    generation: int
    steps_done: int
    """How many calls of `step` have returned along this individual's line, its ancestors' included."""
    heartbeat: Callable[[], None]
    """Call this during a very long step, so that the worker is not taken for stuck."""

    def setup(self, traits: Traits) -> None:
        """Make the model, the optimiser and whatever else the loop needs."""

    def step(self) -> Mapping[str, Any] | None:
        """Train a little. Return metrics, of which a birth keeps the last value of each, or None."""
        raise NotImplementedError(f"{type(self).__name__} must define step(self)")

    def save(self, folder: Path) -> None:
        """Write all that a child needs into this empty folder."""
        raise NotImplementedError(f"{type(self).__name__} must define save(self, folder)")

    def load(self, folder: Path) -> None:
        """Read what `save` wrote. The child's traits must stand: an optimiser's state has its parent's."""
        raise NotImplementedError(f"{type(self).__name__} must define load(self, folder)")

    def evaluate(self) -> Mapping[str, Any]:
        """Return further metrics. It is called after `save`, so nothing that it changes is inherited."""
        return {}

    def close(self) -> None:
        """Release what `setup` has opened, such as environments. It is called also if a step fails."""
