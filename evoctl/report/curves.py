"""A column over the generations, reduced to what a figure can show."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from evo.config import Config
from evo.genealogy import averages
from evo.genealogy.pedigree import Ids
from evo.genealogy.statistics import Floats, floats

MAX_POINTS = 300
KINDS = 8
"""So many of a choice's values have a colour of their own."""
_LARGEST = 1e100  # Axes overflow well before floats do.


def evenly(count: int, most: int = MAX_POINTS) -> Ids:
    """At most `most` of range(count), with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def clipped(values: Floats) -> Floats:
    return np.clip(values, -_LARGEST, _LARGEST)


def drawable(table: pa.Table, column: str) -> Floats:
    return clipped(floats(table, column))


@dataclass(frozen=True)
class Quantity:
    """A column as numbers, by id. A choice, or a column of text, has codes into `labels`.

    A code also stands for the value's colour in every figure, so the first `KINDS` are the commonest values.
    """

    name: str
    values: Floats
    labels: list[str] | None = None
    log: bool = False
    bounded: bool = False

    @classmethod
    def of(cls, table: pa.Table, column: str, config: Config) -> Self:
        name = column.partition("_")[2] if column.startswith(("trait_", "metric_")) else column
        is_trait = column.startswith("trait_")
        scale = averages.scale(table, name, config.traits[name]) if is_trait else "linear"
        if scale == "choice" or table[column].type == pa.string():
            counts = pc.value_counts(table[column].drop_null()).to_pylist()
            cells = [one["values"] for one in sorted(counts, key=lambda one: -one["counts"])]
            cells = [*sorted(cells[:KINDS]), *sorted(cells[KINDS:])]
            codes = pc.index_in(table[column], pa.array(cells, table[column].type))
            return cls(name, codes.cast(pa.float64()).to_numpy(), list(map(averages.label, cells)))
        values = drawable(table, column)
        if column == "risk":
            goal = config.selection.goal
            return cls(goal.name, goal.sign * values)
        return cls(name, values, log=scale == "log", bounded=is_trait)

    def extent(self, shown: Floats) -> tuple[float, float]:
        """The ends of a colour scale. A few diverged individuals must not leave all others one colour."""
        values = self.values if self.bounded else shown
        finite = values[np.isfinite(values)]
        low, high = np.quantile(finite, [0, 1] if self.bounded else [0.01, 0.97]) if finite.size else (0, 1)
        if high - low <= 1e-12 * abs(high):
            low, high = sorted((low / 2, high * 1.5)) if high else (-0.5, 0.5)
        return float(low), float(high)


@dataclass(frozen=True)
class Spread:
    generations: Ids
    mean: Floats
    """Geometric, for a log trait."""
    low: Floats
    """The 10th percentile, and `high` the 90th."""
    high: Floats

    @property
    def has_band(self) -> bool:
        return len(self.generations) > 1 and bool((self.high > self.low).any())


class Census:
    """The members of evenly spaced generations, or of all in a short run."""

    def __init__(self, table: pa.Table, centred: NDArray[np.bool_] | None = None) -> None:
        """`centred` says by generation where slot 0, a strategy's centre, stands in place of the mean."""
        born = table["generation"].to_numpy()
        self.generations = evenly(int(born[-1]) + 1)
        first, end = born.searchsorted(self.generations), born.searchsorted(self.generations + 1)
        self._ids = first[:, None] + np.arange((end - first).max())
        self._present: NDArray[np.bool_] = self._ids < end[:, None]
        self._centred = False if centred is None else centred[self.generations]

    def members(self, values: Floats) -> Floats:
        """[generation, slot], with NaN where a generation is smaller than others."""
        return np.where(self._present, values.take(self._ids, mode="clip"), np.nan)

    def spread(self, values: Floats, log: bool = False) -> Spread:
        ordered = np.sort(self.members(values))  # NaN goes last.
        counts = np.isfinite(ordered).sum(1)
        low, high = (
            ordered[np.arange(len(counts)), np.rint(q * (counts - 1)).astype(int)] for q in (0.1, 0.9)
        )
        with np.errstate(invalid="ignore"):
            mean = np.nansum(np.log(ordered) if log else ordered, 1) / counts
        mean = np.where(self._centred, values[self._ids[:, 0]], np.exp(mean) if log else mean)
        return Spread(self.generations, mean, low, high)

    def shares(self, codes: Floats, kinds: int) -> Floats:
        """[kind, generation]"""
        counts = [
            np.bincount(row[np.isfinite(row)].astype(int), minlength=kinds) for row in self.members(codes)
        ]
        shares: Floats = np.transpose(counts) / self._present.sum(1)
        return shares
