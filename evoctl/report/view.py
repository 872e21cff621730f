"""What the live page draws. Its size does not grow with the run."""

from dataclasses import asdict
from typing import Any

import numpy as np

from ecology import InputError
from evo.genealogy.queries import Genealogy
from evoctl.report.data import ReportData
from evoctl.report.findings import findings
from evoctl.report.layout import MAX_ROWS, Window

_MARKS, _GENERATIONS = 6_000, 50


def view(genealogy: Genealogy, column: str | None, last: int | None) -> dict[str, Any] | None:
    """The generations up to `last`, coloured by a column. None before the founders are there."""
    table = genealogy.table()
    if not len(table):
        return None
    data = ReportData(table, genealogy.record)
    # In the table's order: a live page should not change its colours as selection goes on.
    traits = [name for name in table.column_names if name.startswith("trait_")]
    columns = [*traits, "risk", "fitness", *data.metrics]
    columns += ["partition"] if "partition" in table.column_names else []
    if (column := column or columns[0]) not in columns:
        raise InputError(f"the run has no column {column} to colour by")
    colour = data.quantity(column)
    width = min(_GENERATIONS, _MARKS // min(len(data.pedigree.living), MAX_ROWS))
    window = Window.of(data.pedigree, data.winner["id"], data.last if last is None else last, width)
    values = colour.values[window.ids]
    return {
        "generation": data.last,
        "winner": data.winner["id"],
        "findings": findings(data.summary),
        "columns": columns,
        "colour": {
            "column": column,
            "labels": colour.labels,
            "log": colour.log,
            "range": colour.extent(values),
        },
        "curves": [
            {"name": quantity.name, "log": quantity.log} | _lists(asdict(data.census.spread(quantity.values)))
            for quantity in map(data.quantity, dict.fromkeys(["risk", column]))
            if not quantity.labels
        ],
        "window": _lists(asdict(window) | {"values": values}),
    }


def _lists(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: np.asarray(value).tolist() for name, value in fields.items()}
