"""A snapshot of a run, with what its figures share."""

from functools import cached_property

from evo.genealogy.snapshot import Snapshot
from evoctl.report.curves import Census, Quantity


class ReportData(Snapshot):
    @cached_property
    def census(self) -> Census:
        return Census(self.table)

    def quantity(self, column: str) -> Quantity:
        return Quantity.of(self.table, column, self.record.config)

    @cached_property
    def traits(self) -> list[str]:
        """Their columns, starting with the one that selection moved most."""
        moved = {f"trait_{name}": abs(t["drift_z"] or 0) for name, t in self.totals["traits"].items()}
        columns = [name for name in self.table.column_names if name.startswith("trait_")]
        return sorted(columns, key=lambda column: -moved.get(column, 0))

    @property
    def metrics(self) -> list[str]:
        return [name for name in self.table.column_names if name.startswith("metric_")]
