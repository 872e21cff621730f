"""What the generation loop asks of workers, and what they answer. Weights travel in neither."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

import numpy as np

from evo.population.traits import Value
from evo.storage.curves import Points
from evo.storage.record import Settled

DIVERGED = "diverged"
"""Before its match, the one metric of an individual: whether it has NaN weights."""


@dataclass(frozen=True)
class Parent:
    generation: int
    slot: int
    sha256: str | None = field(compare=False)
    """It is None until the checkpoint is stored."""
    ticket: int | None = field(default=None, compare=False)
    """The id of the attempt that made this parent: its key in a worker's cache."""
    traits: Mapping[str, Value] = field(default_factory=dict, compare=False)
    """Its own traits, for building its model as a teacher."""


@dataclass(frozen=True)
class Update:
    """An evolution strategy's step from the last generation's centre."""

    seed: int
    """The one that its members' noise was drawn from."""
    coefficients: tuple[float, ...]
    """By slot, how much of each one's noise the centre gains."""


@dataclass(frozen=True)
class Birth:
    """It names all its inputs, so any worker can do it, and do it again, with the same result.

    Six roles make no individual. `inspection` looks at a new model for what would go wrong, and `trial`
    decides whether to compile. `base` trains the shared base model, `calibration` trains the model that sets
    tau, and `winning` gives the best individual's answers. A `match` evaluates its parent against its donors.
    """

    role: Literal[
        "inspection",
        "trial",
        "base",
        "calibration",
        "winning",
        "match",
        "founder",
        "child",
        "survivor",
        "elite",
        "centre",
        "member",
    ]
    traits: Mapping[str, Value]
    id: int = -1
    generation: int = 0
    slot: int = 0
    parent: Parent | None = None
    """It is set if the individual starts from its parent's weights."""
    parent_id: int | None = None
    """The parent in the genealogy, whatever weights the individual starts from."""
    ticket: int = field(default=0, compare=False)
    """The id of this attempt. Two attempts at one birth may come out differently on a GPU."""
    donors: Mapping[int, Parent] = field(default_factory=dict)
    """The donors by id, in the order in which they are merged."""
    speakers: Mapping[int, Parent] = field(default_factory=dict)
    """The individual whose text it trains on, by id, if there is one."""
    before: int = 0
    """For a birth that makes no individual: the generation whose settings it has."""
    keeps_metrics: bool = False
    """Whether it is an elite that takes its parent's metrics, as its evaluation would be the same again."""
    settled: Settled = Settled()  # noqa: RUF009
    update: Update | None = None
    is_stored: bool = True
    """A strategy's member is only hashed, unless it is replayed."""
    steps_before: int = 0
    strength: float | None = None
    """For its row of the table."""

    @property
    def is_founder(self) -> bool:
        return self.is_individual and not self.generation

    @property
    def sources(self) -> dict[int, Parent]:
        """All the individuals whose weights it needs, by id."""
        own = {} if self.parent is None or self.parent_id is None else {self.parent_id: self.parent}
        return {**own, **self.speakers, **self.donors}

    def located(self, where: Callable[[int, Parent], Parent], ticket: int = 0) -> "Birth":
        """Return the birth with a ticket, and with each source replaced by `where(id, source)`."""
        parent = self.parent and (
            self.parent if self.parent_id is None else where(self.parent_id, self.parent)
        )
        donors = self.donors and {key: where(key, source) for key, source in self.donors.items()}
        speakers = self.speakers and {key: where(key, source) for key, source in self.speakers.items()}
        return replace(self, parent=parent, donors=donors, speakers=speakers, ticket=ticket)

    @property
    def is_individual(self) -> bool:
        return self.role not in ("inspection", "trial", "base", "calibration", "winning", "match")

    def __str__(self) -> str:
        if self.role == "match":
            return (
                f"the match of individual {self.parent_id} (generation {self.generation}, slot {self.slot})"
            )
        if not self.is_individual:
            return f"the {self.role} model"
        return f"individual {self.id} (generation {self.generation}, slot {self.slot})"


@dataclass(frozen=True)
class Keeping:
    """What a worker is to do with checkpoints."""

    writes: bool = True
    """Whether new ones are written at once. If not, they are hashed, and held while their children train."""
    best: frozenset[int] = frozenset()
    """The tickets of those that are to be held for longer."""
    committed: float = math.inf
    """Nothing is asked about the births before this generation."""


@dataclass(frozen=True)
class Batch:
    """What a worker is given at once: births of one generation, each with a ticket of its own."""

    births: Sequence[Birth]
    upcoming: Parent | None = None
    """The parent that the worker's next birth will probably start from."""
    one_at_a_time: bool = False
    """Whether each birth is to train alone, to find which one has spoilt a device."""
    keeping: Keeping = Keeping()


@dataclass(frozen=True)
class Measurement:
    metrics: Mapping[str, float]
    distances: Sequence[float] = ()
    """Behavioural distances between worlds: the upper triangle, row by row."""
    scores: np.ndarray | None = field(default=None, compare=False)
    """The score of each case, with `selection.sharing`."""


@dataclass(frozen=True)
class Description:
    """What an inspection learns of the organism."""

    stack_size: int = 1
    """The most births that train together."""
    stack_rows: int = 0
    """If above 0, each run of this many slots is a stack, which costs the same however few are in it."""
    unsettled_size: int | None = None
    """If the size of the stacks is still to be settled: the most that suits a worker."""
    takes_its_share: bool = False
    """Whether a stack is then to be a worker's whole share of the population, as on a GPU."""
    own_bytes: int = 0
    """The size of each individual's checkpoint."""
    shared_bytes: int = 0
    has_answers: bool = False


@dataclass(frozen=True)
class Stored:
    """A checkpoint that is hashed. A birth that leaves none has no hash."""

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
    """The organism's error, if it is recorded. There are then no weights and no metrics."""
    warnings: Sequence[str] = ()
    curves: Mapping[str, Points] = field(default_factory=dict)
    description: Description | None = None
    answers: Sequence[Mapping[str, str | None]] = ()
    not_compiled: str | None = None
    """A trial's reason why the run is not to be compiled, as a clause that follows "as"."""


@dataclass(frozen=True)
class Developed:
    """A worker has done its births, and can take others while it stores these."""

    worker: Hashable
    outcomes: Sequence[Outcome]
    stored: Future[list[Stored]]
    """It ends once their checkpoints are hashed, and written if the batch said so."""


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
        """Return the seconds on a clock that stops while all of the run's processes are suspended."""

    def ready(self) -> Sequence[Hashable]:
        """Return the workers that can take births, or are doing some."""

    def wanted(self) -> int:
        """Return how many workers the run asks for, whether or not they have come."""

    def start(self, worker: Hashable, batch: Batch, lenders: Mapping[int, Hashable]) -> None:
        """Give an idle worker a batch. `lenders` may hold its parents, by ticket."""

    def write(self, worker: Hashable, tickets: Sequence[int]) -> Future[list[Stored]]:
        """Have a worker write checkpoints that it has only hashed. It hears of this before its next batch."""

    def poll(self) -> Sequence[Event]:
        """Return what has happened since the last call. Wait a moment if nothing has."""

    def replace(self, worker: Hashable, reason: str) -> None:
        """End a worker. No event says so."""

    def excesses(self, partitions: Sequence[str]) -> list[float]:
        """Return the exact excess of each partition on the run's ecology."""
