"""A snapshot of a run, with what its figures share."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from evo.genealogy.pedigree import Ids
from evo.genealogy.snapshot import Snapshot
from evoctl.report.curves import Census, Quantity, Spread
from evoctl.report.findings import findings
from evoctl.report.layout import Window

MOST_DONATIONS = 400

_MOST_ERAS_MARKED = 60


@dataclass(frozen=True)
class Donations:
    """The links from donors that a drawing shows, as places in its window."""

    children: Ids
    donors: Ids
    caption: str


class ReportData(Snapshot):
    @cached_property
    def findings(self) -> list[str]:
        return findings(self)

    @cached_property
    def census(self) -> Census:
        return Census(self.table, self.strategic)

    @property
    def middle(self) -> str:
        """What the line of a spread is."""
        if self.strategic.any():
            return "centre" if self.strategic.all() else "mean or centre"
        return "mean"

    @property
    def legend(self) -> str:
        """What the page's curves over the generations are."""
        lines = "a strategy's centres" if self.strategic.any() else "means"
        lines = f"means, or {lines}" if self.strategic.any() and not self.strategic.all() else lines
        apart = " Each generation met other opponents." * bool(self.record.config.evaluation.opponents)
        return f"The curves above are {lines}, in a band from the 10th to the 90th percentile.{apart}"

    def quantity(self, column: str) -> Quantity:
        return Quantity.of(self.table, column, self.record.config)

    def spread(self, quantity: Quantity) -> Spread:
        return self.census.spread(quantity.values, quantity.log)

    def is_the_goal(self, metric: str) -> bool:
        """Whether the curve of the risk, with its goal's sign, is this metric's."""
        return self.record.config.selection.metric_weights == {metric: self.goal.sign}

    @cached_property
    def shores(self) -> list[float]:
        """The heights between islands, as they are in the last generation."""
        if self.islands is None:
            return []
        sizes = np.bincount(self.islands[self.pedigree.living])
        return [float(height) for height in sizes.cumsum()[:-1] / sizes.sum()]

    def window(self, last: int, width: int, also: int | None = None) -> Window:
        return Window.of(self.pedigree, self.winner["id"], last, width, also, self.islands)

    def donations(self, window: Window, line: Ids, whose: str) -> Donations:
        """Return all links within the window, or if they are many, those into this line, which is `whose`."""
        children, donors = self.donor_links
        starts, (first, last) = self.pedigree.starts, window.generations[[0, -1]]
        count = int(((children >= starts[first + 1]) & (children < starts[last + 1])).sum())
        shown, which = (
            np.isin(children, window.ids) & np.isin(donors, window.ids),
            "between drawn individuals",
        )
        if shown.sum() > MOST_DONATIONS:
            shown, which = shown & np.isin(children, line), f"into {whose} line"
        caption = "Dashed orange lines come from donors." if count else ""
        if shown.sum() < count:
            caption += f" {shown.sum():,} of the {count:,} such links here are drawn: those {which}."
        return Donations(
            window.ids.searchsorted(children[shown]), window.ids.searchsorted(donors[shown]), caption
        )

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
    def varying_traits(self) -> list[str]:
        return [] if self.strategic.all() else self.traits

    @property
    def metrics(self) -> list[str]:
        return [name for name in self.table.column_names if name.startswith("metric_")]
