"""What the generation loop asks of workers, and what they answer. Weights travel in neither."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

import numpy as np

from evo.population.traits import Value


@dataclass(frozen=True)
class Parent:
    generation: int
    slot: int
    sha256: str | None = field(compare=False)
    """None until its checkpoint is stored."""
    ticket: int | None = field(default=None, compare=False)
    """Under which a worker may hold its checkpoint."""
    traits: Mapping[str, Value] = field(default_factory=dict, compare=False)
    """Its own, where its model is to be built."""
    nearby_sha256: str | None = field(default=None, compare=False)
    """Of a small checkpoint that a worker on the same disk has written, or is writing."""


@dataclass(frozen=True)
class Birth:
    """It names all its inputs, so any worker can do it, and do it again, with the same result.

    Four roles make no individual: `inspection` looks at a new model for what would go wrong, `base` trains
    the shared base model, `calibration` the model that sets tau, and `winning` gives the best's answers.
    """

    role: Literal["inspection", "base", "calibration", "winning", "founder", "child", "survivor", "elite"]
    traits: Mapping[str, Value]
    id: int = -1
    generation: int = 0
    slot: int = 0
    parent: Parent | None = None
    """Set where the individual starts from its parent's weights."""
    parent_id: int | None = None
    """Its line of descent, whatever it starts from."""
    ticket: int = field(default=0, compare=False)
    """Tells this attempt from every other, as two may come out differently on a GPU."""
    donors: Mapping[int, Parent] = field(default_factory=dict)
    """By id, in the order in which they give."""
    speakers: Mapping[int, Parent] = field(default_factory=dict)
    """By id: the one whose text it trains on, if any."""
    before: int = 0
    """Of one that makes no individual: the generation whose settings it has."""
    is_measured: bool = False
    """Of an elite that takes its parent's metrics, as its evaluation would be the same again."""

    @property
    def sources(self) -> dict[int, Parent]:
        """All whose weights it needs, by id."""
        own = {} if self.parent is None or self.parent_id is None else {self.parent_id: self.parent}
        return {**own, **self.speakers, **self.donors}

    def located(self, where: Callable[[int, Parent], Parent], ticket: int = 0) -> "Birth":
        """With a ticket, and each of its sources as a function of that one's id gives it."""
        found = {key: where(key, source) for key, source in self.sources.items()}
        parent = self.parent if self.parent_id is None else found.get(self.parent_id)
        donors, speakers = ({key: found[key] for key in group} for group in (self.donors, self.speakers))
        return replace(self, parent=parent, donors=donors, speakers=speakers, ticket=ticket)

    @property
    def is_individual(self) -> bool:
        return self.role not in ("inspection", "base", "calibration", "winning")

    def __str__(self) -> str:
        if not self.is_individual:
            return f"the {self.role} model"
        return f"individual {self.id} (generation {self.generation}, slot {self.slot})"


@dataclass(frozen=True)
class Batch:
    """What a worker is given at once: births of one generation, each with a ticket of its own."""

    births: Sequence[Birth]
    upcoming: Parent | None = None
    """Which the worker's next birth will probably start from."""


@dataclass(frozen=True)
class Measurement:
    metrics: Mapping[str, float]
    distances: Sequence[float] = ()
    """Behavioural distances between worlds: the upper triangle, row by row."""
    scores: np.ndarray | None = field(default=None, compare=False)
    """By case, with `selection.sharing`."""


@dataclass(frozen=True)
class Description:
    """What an inspection learns of the organism."""

    stack_size: int = 1
    stack_rows: int = 0
    """Above 0: each run of so many slots is a stack, which costs as much however few of it are there."""
    own_bytes: int = 0
    """Of each individual's checkpoint."""
    shared_bytes: int = 0
    has_answers: bool = False


@dataclass(frozen=True)
class Stored:
    """A checkpoint that is written. A birth that leaves none has no hash."""

    sha256: str | None = None
    nan_weights: bool = False


@dataclass(frozen=True)
class Outcome:
    """All that selection needs. It is known before the checkpoint is written."""

    measurement: Measurement
    before_mutation: Measurement | None = None
    train_seconds: float = 0
    evaluate_seconds: float = 0
    storage_seconds: float = 0
    error: str | None = None
    """Set, with no weights and no metrics, where the organism's error is recorded."""
    warnings: Sequence[str] = ()
    description: Description | None = None
    answers: Sequence[Mapping[str, str | None]] = ()
    stored: Stored | None = None
    """What a small checkpoint will be stored as. A larger one is hashed as it is written."""


@dataclass(frozen=True)
class Developed:
    """A worker has done its births, and can take others while it stores these."""

    worker: Hashable
    outcomes: Sequence[Outcome]
    stored: Future[list[Stored]]


@dataclass(frozen=True)
class Failed:
    """A worker's births have raised an error."""

    worker: Hashable
    error: Exception


@dataclass(frozen=True)
class Gone:
    """A worker is lost, with all that it had not yet stored."""

    worker: Hashable
    reason: str


Event = Developed | Failed | Gone


class Workers(Protocol):
    """The worker seam. It only carries messages: `dispatch` decides who does what, and what a loss means."""

    def now(self) -> float:
        """Seconds on a clock that stands still while all of the run's processes do, as on a laptop asleep."""

    def ready(self) -> Sequence[Hashable]:
        """All that can take births, or are doing some."""

    def start(self, worker: Hashable, batch: Batch, lenders: Mapping[int, Hashable]) -> None:
        """Give an idle worker a batch. `lenders` may hold its parents, by ticket."""

    def share_a_disk(self, worker: Hashable, other: Hashable) -> bool:
        """Whether each sees the other's files at once. Another node of a network file system may not."""

    def poll(self) -> Sequence[Event]:
        """What has happened since the last call. It waits a moment if nothing has."""

    def replace(self, worker: Hashable, reason: str) -> None:
        """End a worker. No event says so."""

    def excesses(self, partitions: Sequence[str]) -> list[float]:
        """The exact excess of each partition on the run's ecology."""
