"""The loop's state: the few facts about a run's past that its next generation depends on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from evo.config import Config
from evo.storage import individuals
from evo.storage.individuals import Row
from evo.storage.record import Record
from evo.storage.run import StoredRun


@dataclass
class LoopState:
    record: Record
    generation: int = -1
    """The last committed one."""
    last: pa.Table | None = None
    top: Sequence[Row] = ()
    """The best few, whose weights stay. The best comes first."""
    _record_risk: float = math.inf
    _record_generation: int = -1

    @classmethod
    def read(cls, run: StoredRun) -> Self:
        state = cls(run.record)
        for block in individuals.blocks(run):
            state.add(block)
        return state

    @property
    def config(self) -> Config:
        return self.record.config

    def add(self, table: pa.Table) -> None:
        """Take in the next whole generations."""
        risks = individuals.contending_risks(table, self.record)
        numbers, starts = np.unique(table["generation"].to_numpy(), return_index=True)
        lowest = np.minimum.reduceat(risks, starts)
        since = self.record.comparable_since(int(numbers[-1]))
        for number, risk in zip(numbers, lowest, strict=True):
            if number == since or risk < self._record_risk - self.config.stopping.min_delta:
                self._record_risk, self._record_generation = risk, number
        self.generation = int(numbers[-1])
        self.last = table.slice(starts[-1])
        count = self.record.settings_at(self.generation).config.checkpoint.keep_best
        self.top = individuals.top_rows(table, self.record, count, self.top)

    @property
    def best(self) -> Row | None:
        return self.top[0] if self.top else None

    @property
    def on_plateau(self) -> bool:
        patience = self.config.stopping.patience
        return patience is not None and bool(self.generation - self._record_generation >= patience)

    @property
    def at_target(self) -> bool:
        target = self.config.stopping.target
        if target is None or self.best is None:
            return False
        return bool(self.best["risk"] <= (-target if self.config.selection.maximize else target))

    @property
    def early_end(self) -> str | None:
        """The key of the stopping rule that ends the run before its total, if one does."""
        if self.generation >= self.config.generations:
            return None
        return "stopping.target" if self.at_target else "stopping.patience" if self.on_plateau else None

    @property
    def complete(self) -> bool:
        return self.generation >= self.config.generations or self.early_end is not None
