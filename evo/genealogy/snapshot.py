"""One reading of a run, so that all that is said of it is about the same generations."""

import pyarrow as pa

from evo.genealogy import statistics
from evo.genealogy.pedigree import Pedigree
from evo.storage.individuals import best_row, parent_ids
from evo.storage.record import Record


class Snapshot:
    def __init__(self, table: pa.Table, record: Record) -> None:
        """The table has at least the founders."""
        winner = best_row(table)
        assert winner is not None  # No generation is committed without a finite risk.
        self.table = table
        self.record = record
        self.winner = winner
        self.last: int = table["generation"][-1].as_py()
        self.pedigree = Pedigree(parent_ids(table))
        self.line = self.pedigree.line(winner["id"])[::-1]
        """The winner's ancestors and itself, by generation."""
        rows = statistics.per_generation(table, record)
        self.statistics = statistics.by_quantity(rows)
        self.summary = statistics.summary(rows)
