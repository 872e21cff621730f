"""A snapshot of a run, with what its figures share."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from evo.genealogy.snapshot import Snapshot
from evo.genealogy.statistics import floats
from evo.population.selection import Goal
from evoctl.report.curves import Census, Quantity, Spread


class ReportData(Snapshot):
    @cached_property
    def census(self) -> Census:
        return Census(self.table)

    def quantity(self, column: str) -> Quantity:
        return Quantity.of(self.table, column, self.record.config)

    def spread(self, quantity: Quantity) -> Spread:
        return self.census.spread(quantity.values, quantity.log)

    @property
    def goal(self) -> Goal:
        return self.record.config.selection.goal

    @cached_property
    def diverged(self) -> NDArray[np.bool_]:
        """By id."""
        return np.isnan(floats(self.table, "risk"))

    @cached_property
    def marks(self) -> dict[int, str]:
        """The generations after which the run was forked or changed, with which of the two."""
        turns = self.record.turns()
        found = {turn["generation"] - 1: "fork" if "forked_from" in turn else "change" for turn in turns}
        return {generation: word for generation, word in found.items() if 0 <= generation <= self.last}

    @cached_property
    def traits(self) -> list[str]:
        """Their columns, starting with the one on which selection acted most surely."""

        def doubt(column: str) -> tuple[float, float]:
            found = self.summary["traits"][column.removeprefix("trait_")]
            return found["p_value"] or 1, -abs(found["drift_z"] or 0)

        return sorted((name for name in self.table.column_names if name.startswith("trait_")), key=doubt)

    @property
    def metrics(self) -> list[str]:
        return [name for name in self.table.column_names if name.startswith("metric_")]
