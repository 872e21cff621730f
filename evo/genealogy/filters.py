"""Choosing and ordering individuals by their columns."""

import difflib
import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ecology import InputError

_OPERATORS = {
    "<=": "less_equal",
    ">=": "greater_equal",
    "!=": "not_equal",
    "==": "equal",
    "=": "equal",
    "<": "less",
    ">": "greater",
}
_CONDITION = re.compile(rf"(.+?)({'|'.join(_OPERATORS)})(.*)", re.DOTALL)


def chosen(
    table: pa.Table,
    where: Iterable[str],
    sort: str,
    descending: bool,
    limit: int | None,
    unranked: np.ndarray,
) -> pa.Table:
    """The rows that meet every condition, in order. NaN and infinity go last, and ties latest first.

    The `unranked` follow all others in an order by the risk or a metric.
    """
    if limit is not None and limit < 0:
        raise InputError(f"the limit cannot be negative, and is {limit}")
    meets = np.ones(len(table), bool)
    for condition in where:
        meets &= _meets(table, condition)
    places = np.flatnonzero(meets)[::-1]
    column = column_of(table, sort)
    keys = table[column].take(places)
    if pa.types.is_floating(keys.type):
        keys = pc.if_else(pc.is_finite(keys), keys, None)
    order = pc.array_sort_indices(keys, order="descending" if descending else "ascending").to_numpy()
    if column.startswith(("risk", "metric_")) and unranked.any():
        order = order[np.argsort(unranked[places[order]], kind="stable")]
    return table.take(places[order[:limit]])


def column_of(table: pa.Table, name: str) -> str:
    """A trait or a metric needs no prefix, unless another column has its name."""
    columns = [field.name for field in table.schema if not pa.types.is_list(field.type)]
    if name in columns:
        return name
    found = [column for column in (f"trait_{name}", f"metric_{name}") if column in columns]
    if len(found) > 1:
        raise InputError(f"{name} is both a trait and a metric: write {' or '.join(found)}")
    if not found:
        bare = [column.removeprefix("trait_").removeprefix("metric_") for column in columns]
        close = difflib.get_close_matches(name[:100], bare, n=1)
        hint = f"did you mean {close[0]}?" if close else f"it has {', '.join(bare)}"
        raise InputError(f"the run has no column {name!r:.100}; {hint}")
    return found[0]


def named_in(table: pa.Table, condition: str) -> str:
    return column_of(table, _parsed(condition)[0])


def _parsed(condition: str) -> tuple[str, str, str]:
    if not (match := _CONDITION.fullmatch(condition)):
        raise InputError(
            f"{condition!r:.100} is not a condition such as 'generation>=10': "
            f"it needs a column, one of {' '.join(_OPERATORS)}, and a value"
        )
    return match[1].strip(), match[2], match[3].strip()


def _meets(table: pa.Table, condition: str) -> np.ndarray:
    name, operator, text = _parsed(condition)
    column = table[column_of(table, name)]
    value: object
    if pa.types.is_string(column.type):
        value = text[1:-1] if re.fullmatch(r"\".*\"|'.*'", text, re.DOTALL) else text
    elif pa.types.is_boolean(column.type):
        if text.lower() not in ("true", "false"):
            raise InputError(f"{name} is true or false, not {text!r:.100}")
        value = text.lower() == "true"
    else:
        try:
            value, column = float(text), column.cast(pa.float64(), safe=False)
        except ValueError:
            raise InputError(f"{name} is a number, and {text!r:.100} is not") from None
        if np.isnan(value):  # So that `risk=nan` finds those who have diverged.
            column, value = pc.invert(pc.is_finite(column)), True
    met: np.ndarray = pc.call_function(_OPERATORS[operator], [column, value]).fill_null(False).to_numpy()
    return met
