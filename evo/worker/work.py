"""A birth under way, as its steps see it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import wraps

import numpy as np

from evo.config import Config
from evo.engine.births import Birth, Description, Measurement, Outcome, Parent
from evo.organisms.interface import Organism
from evo.randomness import stream
from evo.storage.curves import Points
from evo.storage.weights import Checkpoint
from evo.trainers.faults import OnBehalfOf
from evo.trainers.trainer import Life, Trainer
from evo.worker.cache import Borrow, CheckpointCache
from evo.worker.instance import Instance


@dataclass
class Work:
    """Each step reads it and adds to it."""

    birth: Birth
    position: int
    """Its index in its group."""
    instance: Instance
    trainer: Trainer
    checkpoints: CheckpointCache
    borrow: Borrow
    upcoming: Parent | None
    """The parent that the worker's next birth will probably start from."""

    life: Life = field(init=False)
    measurement: Measurement = field(default_factory=lambda: Measurement({}))
    before_mutation: Measurement | None = None
    checkpoint: Checkpoint | None = None
    """What is handed over to be stored."""
    warnings: list[str] = field(default_factory=list)
    description: Description | None = None
    not_compiled: str | None = None
    answers: list[dict[str, str | None]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """The time of its steps, by what they count as."""

    @property
    def organism(self) -> Organism:
        return self.instance.organism

    @property
    def config(self) -> Config:
        return self.instance.settings.config

    def stream(self, purpose: str) -> np.random.Generator:
        """Return the birth's own random numbers for a purpose."""
        birth = self.birth
        if not birth.is_individual:
            purpose = f"{birth.role} {purpose}"
        return stream(self.config.seed, purpose, birth.generation, birth.slot)

    def checkpoint_of(self, parent: Parent) -> Checkpoint:
        return self.checkpoints.of_parent(parent, self.borrow)

    def outcome(self) -> Outcome:
        return Outcome(
            self.measurement,
            self.before_mutation,
            self.seconds["training"],
            self.seconds["evaluation"],
            self.seconds["storage"],
            warnings=self.warnings,
            curves=self._curves(),
            description=self.description,
            not_compiled=self.not_compiled,
            answers=self.answers,
        )

    def _curves(self) -> dict[str, Points]:
        if not (life := getattr(self, "life", None)):
            return {}
        points = life.curves.points(len(life.learning_rates), life.steps_taken)
        return {
            name: ([life.steps_before + step for step in steps], values)
            for name, (steps, values) in points.items()
        }


Step = Callable[[Sequence[Work]], None]
"""It gets those births of a group that take it."""


def for_each(step: Callable[[Work], None]) -> Step:
    """Make a step of a function of one birth. An error in it is that birth's."""

    @wraps(step)
    def for_group(group: Sequence[Work]) -> None:
        for work in group:
            with OnBehalfOf(work.birth.slot):
                step(work)

    return for_group
