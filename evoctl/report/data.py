"""A snapshot of a run, with what its figures share."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from evo.genealogy.pedigree import Ids
from evo.genealogy.snapshot import Snapshot
from evo.genealogy.statistics import floats
from evo.population.selection import Goal
from evoctl.report.curves import Census, Quantity, Spread
from evoctl.report.layout import Window

MOST_DONATIONS = 400

_MOST_ERAS_MARKED = 60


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
    def islands(self) -> Ids | None:
        """By id."""
        return self.table["island"].to_numpy() if "island" in self.table.column_names else None

    @cached_property
    def shores(self) -> list[float]:
        """The heights between islands, as they are in the last generation."""
        if self.islands is None:
            return []
        sizes = np.bincount(self.islands[self.pedigree.living])
        return [float(height) for height in sizes.cumsum()[:-1] / sizes.sum()]

    def window(self, last: int, width: int, also: int | None = None) -> Window:
        return Window.of(self.pedigree, self.winner["id"], last, width, also, self.islands)

    def donations(self, window: Window, line: Ids) -> tuple[Ids, Ids]:
        """The places in the window of children and of their donors: all, or if they are many, this line's."""
        children, donors = self.donor_links
        shown = np.isin(children, window.ids) & np.isin(donors, window.ids)
        if shown.sum() > MOST_DONATIONS:
            shown &= np.isin(children, line)
        return window.ids.searchsorted(children[shown]), window.ids.searchsorted(donors[shown])

    @cached_property
    def marks(self) -> dict[int, str]:
        """The generations after which the run was forked or changed, or an era began, with which."""
        turns = self.record.turns()
        found = {turn["generation"] - 1: "fork" if "forked_from" in turn else "change" for turn in turns}
        found = {start - 1: "era" for start in self.record.era_starts(self.last)[-_MOST_ERAS_MARKED:]} | found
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
