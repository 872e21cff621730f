"""A birth under way, as its steps see it."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from evo.engine.births import Birth, Description, Measurement, Outcome, Parent
from evo.engine.building import Builder, Model
from evo.engine.checkpoints import Borrow, Checkpoints
from evo.engine.merging import Method
from evo.engine.saving import as_stored, is_small
from evo.organisms.interface import Life, Organism
from evo.randomness import stream
from evo.storage.record import GenerationSettings
from evo.storage.weights import Checkpoint


class Stopwatch:
    """Sums the time of the blocks that it is entered for."""

    seconds = 0.0

    def __enter__(self) -> None:
        self.seconds -= time.perf_counter()

    def __exit__(self, *error: object) -> None:
        self.seconds += time.perf_counter()


@dataclass
class Work:
    """One birth under way. Each step reads it and adds to it."""

    birth: Birth
    organism: Organism
    settings: GenerationSettings
    builder: Builder
    merge: Method | None
    checkpoints: Checkpoints
    borrow: Borrow
    model: Model = field(init=False)
    life: Life = field(init=False)
    """Made by `build`, as the model is."""
    measurement: Measurement = field(default_factory=lambda: Measurement({}))
    reported: Mapping[str, Any] | None = None
    """By the evaluation of its stack."""
    before_mutation: Measurement | None = None
    checkpoint: Checkpoint | None = None
    """What is handed over to be stored."""
    warnings: list[str] = field(default_factory=list)
    description: Description | None = None
    answers: list[dict[str, str | None]] = field(default_factory=list)
    evaluate_seconds: float = 0
    storing: Stopwatch = field(default_factory=Stopwatch)
    """For the time that counts as storage."""

    def stream(self, purpose: str) -> np.random.Generator:
        """The birth's own random numbers for a purpose."""
        birth = self.birth
        if not birth.is_individual:
            purpose = f"{birth.role} {purpose}"
        return stream(self.organism.config.seed, purpose, birth.generation, birth.slot)

    def source(self, source: Parent) -> Checkpoint:
        """Of the parent or a donor."""
        with self.storing:
            return self.checkpoints.of_source(source, self.borrow)

    def outcome(self, train_seconds: float) -> Outcome:
        return Outcome(
            self.measurement,
            self.before_mutation,
            train_seconds,
            self.evaluate_seconds,
            self.storing.seconds,
            warnings=self.warnings,
            description=self.description,
            answers=self.answers,
            stored=as_stored(self.checkpoint) if self.checkpoint and is_small(self.checkpoint) else None,
        )
