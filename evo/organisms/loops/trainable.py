"""The base class for a training loop of one's own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch

import evo.settings
from evo.population.traits import Traits

Value = TypeVar("Value")


@dataclass
class Circumstances:
    """What a birth tells its trainable. The defaults serve an instance that is made outside a run."""

    settings: Any
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    seed: int = 0
    generation: int = 0
    steps_done: int = 0
    heartbeat: Callable[[], None] = field(default_factory=lambda: lambda: None)


class _Told(Generic[Value]):
    """An attribute that is not in `vars(self)`, and gives way to one of the user's with its name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, trainable: "Trainable | None", owner: type) -> Value:
        if trainable is None:
            return self  # type: ignore[return-value]
        if not hasattr(trainable, "_circumstances"):
            trainable._circumstances = Circumstances(trainable.Settings())
        value: Value = getattr(trainable._circumstances, self._name)
        return value


class Trainable:
    """Subclass this with `setup`, `step`, `save` and `load`.

    Each birth has an instance of its own, made without arguments. It is set up, loads its parent's folder if
    it has a parent, takes `development.steps` steps, and saves the folder that its children will load.

    The global generators of torch, NumPy and Python are seeded from `seed` at first. Before `load` they are
    set to go on from the parent's if the child has its parent's slot, and are otherwise seeded anew.
    """

    __slots__ = ("_circumstances",)
    _circumstances: Circumstances

    Settings: ClassVar[type[evo.settings.Settings]] = evo.settings.Settings
    """Validates the config's `[task]` table."""
    training_settings: ClassVar[frozenset[str]] = frozenset()
    """The keys of `[task]` that change neither the data, the model nor the metrics: a run may alter them."""

    settings = _Told[Any]()
    """What `Settings` makes of `[task]`."""
    device = _Told[torch.device]()
    seed = _Told[int]()
    """This birth's own, below 2**31."""
    generation = _Told[int]()
    steps_done = _Told[int]()
    """How many calls of `step` have returned along this individual's line, its ancestors' included."""
    heartbeat = _Told[Callable[[], None]]()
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
