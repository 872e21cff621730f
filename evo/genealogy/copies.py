"""Rows that hold the same model. An elite is a row of its own, with its parent's weights and traits."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from evo.genealogy.pedigree import Ids


def model_numbers(rows: pa.Table) -> Ids:
    """Return a number for each row, which is the same where the weights and the traits are."""
    names = ["weights_sha256", *(name for name in rows.column_names if name.startswith("trait_"))]
    # One that failed has no weights, and is nobody's copy.
    cells = zip(rows["id"].to_pylist(), *(rows[name].to_pylist() for name in names), strict=True)
    numbers: dict[tuple[object, ...], int] = {}
    found = [numbers.setdefault((weights or id_, *traits), len(numbers)) for id_, weights, *traits in cells]
    return np.array(found, np.int64)


def are_copies(line: pa.Table) -> NDArray[np.bool_]:
    """For rows of which each is the parent of the next, return which are their parent's model unchanged."""
    is_same: NDArray[np.bool_] = np.diff(model_numbers(line), prepend=-1) == 0
    return is_same


def without_copies(rows: pa.Table) -> pa.Table:
    """Return the last row of each model, in order."""
    _, from_the_end = np.unique(model_numbers(rows)[::-1], return_index=True)
    return rows.take(np.sort(len(rows) - 1 - from_the_end))
