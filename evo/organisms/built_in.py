"""What the organisms that ship with the product may do beyond a user's.

These hooks have a base class of their own, as all plain names of `Organism` are its subclasses' to choose.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar

import torch

from evo.config import Config
from evo.organisms.interface import Organism
from evo.trainers.models import Models
from evo.trainers.trainer import Trainer


@dataclass(frozen=True)
class Saved:
    """A model that a user already has."""

    name: str
    """Its name, as the config gives it."""
    tensors: Mapping[str, Any]
    folder: Path
    """Where a description of it may lie."""


class BuiltIn(Organism):
    learns_from_samples: ClassVar[bool] = False
    """Whether it follows `development.sampled_share` and `evaluation.samples`."""
    function_keys: ClassVar[tuple[str, ...]] = ()
    """The keys of `[task]` that may name a `module:function`, which is then stored with the run."""
    functions: Mapping[str, Callable[..., Any]] = MappingProxyType({})
    """Those functions, by their keys."""
    task_defaults: ClassVar[Mapping[str, Any]] = MappingProxyType({})
    """Values for `[task]` that count as written in the config, as a path that is relative to it."""
    code: Path | None = None
    """The run's copy of the user's code."""
    log: Callable[[str], object] = staticmethod(lambda text: None)
    """In a worker, it adds whole lines to the run's log, but not to the terminal."""

    @classmethod
    def check_config(cls, config: Config) -> None:
        """Raise InputError for a feature that it cannot have."""

    @classmethod
    def scripts(cls, config: Config) -> list[Path]:
        """Return the user's Python files that it runs as programs. They are stored with the run."""
        return []

    @property
    def is_shaped(self) -> bool:
        """Whether `build` gets an individual's traits."""
        return False

    @property
    def has_stacks(self) -> bool:
        """Whether its own trainer takes runs of neighbouring slots as the rows of a stack."""
        return False

    def trainer(self, models: Models, rows: int, cores: int) -> Trainer | None:
        """Return its own trainer, if it has one. That may use `cores` where this changes no bit.

        `rows` is the size of its stacks, or 0 if each individual is to train alone.
        """
        return None

    @classmethod
    def gains_by_gpu(cls, config: Config) -> bool:
        """Return whether `resources.device = "auto"` is to take a GPU for a run of this size."""
        return True

    def adopted(self, models: Iterable[Saved]) -> Iterable[Mapping[str, Any]]:
        """Turn each of `founders.checkpoints` into a state dict of what `build` makes."""
        return (saved.tensors for saved in models)

    def merged(self, model: Any) -> torch.nn.Module | None:
        """For `evoctl export --merged`: return the base model with this adapter's update in its weights."""
        return None

    @classmethod
    def has_answers(cls, config: Config) -> bool:
        return False

    def answers(self, model: Any) -> list[dict[str, str | None]]:
        """Return a few rows for the report, of `prompt`, `expected`, `base` and `answer`."""
        return []


def has_answers(kind: type[Organism], config: Config) -> bool:
    return issubclass(kind, BuiltIn) and kind.has_answers(config)
