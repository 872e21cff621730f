"""What the generation loop asks of workers, and what they answer. Weights travel in neither."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from evo.population.traits import Value


@dataclass(frozen=True)
class Parent:
    generation: int
    slot: int
    sha256: str


@dataclass(frozen=True)
class Birth:
    """It names all its inputs, so any worker can do it, and do it again, with the same result.

    Three roles make no individual: `inspection` looks at a new model for what would go wrong, `base` trains
    the shared base model, and `calibration` the model that sets tau.
    """

    role: Literal["inspection", "base", "calibration", "founder", "child", "survivor", "elite"]
    traits: Mapping[str, Value]
    id: int = -1
    generation: int = 0
    slot: int = 0
    parent: Parent | None = None
    """Set where the individual starts from its parent's weights."""
    parent_id: int | None = None
    """Its line of descent, whatever it starts from."""

    @property
    def is_individual(self) -> bool:
        return self.role not in ("inspection", "base", "calibration")

    def __str__(self) -> str:
        if not self.is_individual:
            return f"the {self.role} model"
        return f"individual {self.id} (generation {self.generation}, slot {self.slot})"


@dataclass(frozen=True)
class Measurement:
    metrics: Mapping[str, float]
    distances: Sequence[float] = ()
    """Behavioural distances between worlds: the upper triangle, row by row."""


@dataclass(frozen=True)
class Outcome:
    sha256: str | None
    measurement: Measurement
    before_mutation: Measurement | None
    train_seconds: float
    evaluate_seconds: float
    nan_weights: bool = False
    error: str | None = None
    """Set, with no weights and no metrics, where the organism's error is recorded."""
    warnings: Sequence[str] = ()


class Workers(Protocol):
    def develop(self, births: Sequence[Birth]) -> list[Outcome]:
        """One outcome per birth, in order, with its checkpoint written to the store."""

    def excesses(self, partitions: Sequence[str]) -> list[float]:
        """The exact excess of each partition on the run's ecology."""
