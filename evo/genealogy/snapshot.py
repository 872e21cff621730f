"""One reading of a run, so that all that is said of it is about the same generations."""

from functools import cached_property
from typing import Any

import pyarrow as pa

from evo.genealogy import donations, statistics, verdicts
from evo.genealogy.pedigree import Ids, Pedigree
from evo.storage.individuals import best_row, donor_links, front_rows, parent_ids
from evo.storage.record import Record


class Snapshot:
    def __init__(self, table: pa.Table, record: Record) -> None:
        """The table has at least the founders."""
        winner = best_row(table, record)
        assert winner is not None  # No generation is committed without a finite risk.
        self.table = table
        self.record = record
        self.winner = winner
        self.last: int = table["generation"][-1].as_py()
        self.pedigree = Pedigree(parent_ids(table))
        self.line = self.pedigree.line(winner["id"])[::-1]
        """The winner's ancestors and itself, by generation."""
        self._rows = rows = statistics.per_generation(table, record)
        self.statistics = statistics.by_quantity(rows)
        self.totals = statistics.summary(rows)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """With the tests for selection, which take a moment."""
        return verdicts.summary(self.table, self.record, self._rows)

    @cached_property
    def donor_links(self) -> tuple[Ids, Ids]:
        """The ids of the child and of the donor, for each donation."""
        return donor_links(self.table)

    @cached_property
    def contributions(self) -> dict[int, float] | None:
        """Each founder's share of the winner's weights."""
        return donations.founder_contributions(self.table, self.record, self.winner["id"])

    @cached_property
    def front(self) -> Ids:
        ids: Ids = front_rows(self.table, self.record)["id"].to_numpy()
        return ids
