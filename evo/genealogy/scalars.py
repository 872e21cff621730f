"""A run's curves under the names that trackers show, with the generation as the step."""

import numpy as np
import pyarrow as pa

from evo.genealogy.statistics import Floats, by_quantity, floats, group_means, per_generation
from evo.storage.record import Record


def curves(table: pa.Table, record: Record) -> dict[str, Floats]:
    """Each by generation, with NaN where it is undefined. The table has at least the founders."""
    quantities, born = by_quantity(per_generation(table, record)), table["generation"].to_numpy()
    found = {
        f"{quantity}/{column}": floats(rows, column)
        for quantity, rows in quantities.items()
        for column in ("mean", "price", "selection", "z")
    }
    found["risk/best"] = best = np.fmin.reduceat(floats(table, "risk"), _starts(born))
    for generation in range(1, len(best)):
        if record.comparable_since(generation) < generation:
            best[generation] = np.fmin(best[generation - 1], best[generation])
    found["population/effective_size"] = floats(quantities["risk"], "effective_size")
    for column in (name for name in table.column_names if name.startswith("metric_")):
        found[f"metrics/{column.removeprefix('metric_')}"] = group_means(floats(table, column), born)
    return found


def steps(table: pa.Table, record: Record, start: int = 0) -> list[tuple[int, float, dict[str, float]]]:
    """For each generation from `start` on: its number, the time of its commit, and its finite scalars."""
    found = curves(table, record)
    times = table["time_committed"].to_numpy()[_starts(table["generation"].to_numpy())]
    return [
        (g, float(times[g]), {tag: float(curve[g]) for tag, curve in found.items() if np.isfinite(curve[g])})
        for g in range(start, len(times))
    ]


def _starts(born: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.diff(born, prepend=-1))
