"""What the live page draws. Its size does not grow with the run."""

import threading
from dataclasses import asdict
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ecology import InputError
from evo.genealogy.queries import Genealogy
from evo.runs.status import described_change
from evoctl.report import breeding
from evoctl.report.data import ReportData
from evoctl.report.findings import findings
from evoctl.report.layout import MAX_ROWS

_MARKS, _GENERATIONS = 6_000, 50


class Views:
    """It keeps what it has worked out for each run until the run goes on."""

    def __init__(self) -> None:
        self._data: WeakKeyDictionary[Genealogy, ReportData] = WeakKeyDictionary()
        self._reading = threading.Lock()

    def of(
        self, genealogy: Genealogy, column: str | None, last: int | None, individual: str | None
    ) -> dict[str, Any] | None:
        """The generations up to `last`, coloured by a column. None before the founders are there.

        By default they are the newest, or those around `individual`, whose line is traced.
        """
        chosen = None if individual is None else genealogy.individual(individual)
        table, record = genealogy.table(), genealogy.record
        if not len(table):
            return None
        with self._reading:
            data = self._data.get(genealogy)
            if data is None or (len(data.table), data.record) != (len(table), record):
                data = self._data[genealogy] = ReportData(table, record)
        return _view(data, column, last, chosen)


def _view(
    data: ReportData, column: str | None, last: int | None, chosen: dict[str, Any] | None
) -> dict[str, Any]:
    # In the table's order: a live page should not change its colours as selection goes on.
    traits = [name for name in data.table.column_names if name.startswith("trait_")]
    columns = [*traits, "risk", "fitness", *data.metrics]
    columns += [name for name in ("island", "era", "partition") if name in data.table.column_names]
    if (column := column or columns[0]) not in columns:
        raise InputError(f"the run has no column {column} to colour by")
    colour = data.quantity(column)
    width = min(_GENERATIONS, _MARKS // min(len(data.pedigree.living), MAX_ROWS))
    if last is None:
        is_recent = chosen is None or chosen["generation"] > data.last - width
        last = data.last if chosen is None or is_recent else chosen["generation"] + width // 4
    traced = (chosen or data.winner)["id"]
    window = data.window(last, width, also=traced)
    values = colour.values[window.ids]
    flags = {"diverged": data.diverged[window.ids], "traced": np.isin(window.ids, data.pedigree.line(traced))}
    return {
        "generation": data.last,
        "winner": data.winner["id"],
        "chosen": traced,
        "goal": asdict(data.goal),
        "findings": [
            *(f"{described_change(turn)}." for turn in data.record.turns()),
            *breeding.notes(data),
            *findings(data.summary),
        ],
        "marks": list(data.marks),
        "shores": data.shores,
        "donations": np.transpose(data.donations(window, data.pedigree.line(traced))).tolist(),
        "scatters": [_lists(asdict(points)) for points in breeding.scatters(data)[:2]],
        "columns": columns,
        "colour": {
            "column": column,
            "labels": colour.labels,
            "log": colour.log,
            "range": colour.extent(values),
        },
        "curves": [
            {"name": quantity.name, "log": quantity.log} | _lists(asdict(data.spread(quantity)))
            for quantity in map(data.quantity, dict.fromkeys(["risk", column]))
            if not quantity.labels
        ],
        "window": _lists(asdict(window) | flags | {"values": values, "most_rows": MAX_ROWS}),
    }


def _lists(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: np.asarray(value).tolist() for name, value in fields.items()}
