"""What the live page draws. Its size does not grow with the run."""

import threading
from dataclasses import asdict
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ecology import InputError
from evo.genealogy.copies import are_copies
from evo.genealogy.queries import Genealogy
from evo.genealogy.snapshot import revision
from evoctl.report.data import ReportData
from evoctl.report.findings import early_end
from evoctl.report.fronts import Scatter
from evoctl.report.layout import MAX_ROWS
from evoctl.report.training import Training

_MARKS, _GENERATIONS = 6_000, 50


class Views:
    """It keeps what it has worked out for each run until the run changes."""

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
        data = self._data_of(genealogy)
        if data is None:
            return None
        training = Training.of(genealogy, (chosen or data.winner)["id"])
        curves = [_lists({"name": name, "places": x, "values": y}) for name, x, y in training.curves]
        return _view(data, column, last, chosen) | {"training": asdict(training) | {"curves": curves}}

    def standing(self, genealogy: Genealogy) -> dict[str, Any]:
        """Return the `revision` that a view must have to be up to date, and any `early_end`."""
        status, data = genealogy.status(), self._data_of(genealogy)
        return {"revision": data and data.revision, "early_end": data and early_end(data, status)}

    def _data_of(self, genealogy: Genealogy) -> ReportData | None:
        table, record = genealogy.table(), genealogy.record
        if not len(table):
            return None
        with self._reading:
            data = self._data.get(genealogy)
            if data is None or data.revision != revision(table, record):
                data = self._data[genealogy] = ReportData(table, record)
        return data


def ancestry(genealogy: Genealogy, individual: str, limit: int) -> dict[str, Any]:
    """Return so many `rows` from an individual back to its founder, and for each whether it is a copy."""
    line = genealogy.ancestor_table(individual, limit + 1)
    is_copy = are_copies(line.take(np.arange(len(line))[::-1]))[::-1]
    return {"rows": line.slice(0, limit).to_pylist(), "copies": is_copy[:limit].tolist()}


def _view(
    data: ReportData, column: str | None, last: int | None, chosen: dict[str, Any] | None
) -> dict[str, Any]:
    # In the table's order: a live page should not change its colours as selection goes on.
    traits = [name for name in data.table.column_names if name.startswith("trait_")]
    columns = [*traits, "risk", "fitness", *data.metrics]
    if data.strategic.all():  # Its traits are constant, and it draws no parents.
        columns = ["risk", *data.metrics]
    columns += [name for name in ("island", "era", "partition") if name in data.table.column_names]
    if (column := column or columns[0]) not in columns:
        raise InputError(f"the run has no column {column} to colour by")
    colour = data.quantity(column)
    width = min(_GENERATIONS, _MARKS // min(len(data.pedigree.living), MAX_ROWS))
    if last is None:
        is_recent = chosen is None or chosen["generation"] > data.last - width
        last = data.last if chosen is None or is_recent else chosen["generation"] + width // 4
    traced = (chosen or data.winner)["id"]
    is_of_strategy = data.strategic[(chosen or data.winner)["generation"]]
    window = data.window(last, width, also=traced)
    values = colour.values[window.ids]
    line, front = data.pedigree.line(traced), Scatter.of(data, traced)
    flags = {"diverged": data.diverged[window.ids], "traced": np.isin(window.ids, line)}
    donations = data.donations(window, line, "the traced")
    scores = ["risk", *(f"metric_{name}" for name in data.objectives if not data.is_the_goal(name))]
    return {
        "revision": data.revision,
        "generation": data.last,
        "winner": data.winner["id"],
        "chosen": traced,
        "role": ("member" if data.members[traced] else "centre") if is_of_strategy else None,
        "goal": asdict(data.goal),
        "legend": data.legend,
        "findings": data.findings,
        "marks": list(data.marks),
        "shores": data.shores,
        "donations": _lists(asdict(donations)),
        "front": front and _lists(asdict(front)) | {"objectives": list(_lists(front.objectives).items())},
        "columns": columns,
        "colour": {
            "column": column,
            "labels": colour.labels,
            "log": colour.log,
            "range": colour.extent(values),
        },
        "curves": [
            {"name": quantity.name, "log": quantity.log} | _lists(asdict(data.spread(quantity)))
            for quantity in map(data.quantity, dict.fromkeys([*scores, column]))
            if not quantity.labels
        ],
        "window": _lists(asdict(window) | flags | {"values": values, "most_rows": MAX_ROWS}),
    }


def _lists(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: np.asarray(value).tolist() for name, value in fields.items()}
