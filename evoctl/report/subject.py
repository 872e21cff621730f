"""One reading of a run, so that all of a report is about the same generations."""

from functools import cached_property

import pyarrow as pa

from evo.genealogy import statistics
from evo.genealogy.pedigree import Pedigree
from evo.genealogy.stores import parents_in
from evo.storage.folder import Record
from evo.storage.individuals import best_row
from evoctl.report.curves import Census, Quantity


class Subject:
    def __init__(self, table: pa.Table, record: Record) -> None:
        """The table has at least the founders."""
        winner = best_row(table)
        assert winner is not None  # No generation is committed without a finite risk.
        self.table = table
        self.record = record
        self.winner = winner
        self.last: int = table["generation"][-1].as_py()
        self.pedigree = Pedigree(parents_in(table))
        self.census = Census(table)
        self.line = self.pedigree.line(winner["id"])[::-1]
        """The winner's ancestors and itself, by generation."""
        rows = statistics.per_generation(table, record)
        self.statistics = statistics.by_quantity(rows)
        self.summary = statistics.summary(rows)

    def quantity(self, column: str) -> Quantity:
        return Quantity.of(self.table, column, self.record.config)

    @cached_property
    def traits(self) -> list[str]:
        """Their columns, starting with the one that selection moved most."""
        moved = {f"trait_{name}": abs(t["drift_z"] or 0) for name, t in self.summary["traits"].items()}
        columns = [name for name in self.table.column_names if name.startswith("trait_")]
        return sorted(columns, key=lambda column: -moved.get(column, 0))

    @property
    def metrics(self) -> list[str]:
        return [name for name in self.table.column_names if name.startswith("metric_")]
