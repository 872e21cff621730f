"""What training logged along a line of descent, as one series of points."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evo.genealogy.history import History
from evo.genealogy.pedigree import Ids
from evo.genealogy.statistics import Floats
from evo.storage.record import Record

MOST_POINTS = 1000


@dataclass(frozen=True)
class LineCurves:
    steps: Ids
    """By point, as `generations` is."""
    generations: Ids
    series: dict[str, tuple[Ids, Floats]]
    """By name: the points at which it was logged, and its values there."""
    stored: int
    """How many points there were before thinning."""

    @classmethod
    def of(cls, rows: pa.Table, record: Record, most: int | None = MOST_POINTS) -> Self:
        """`rows` are the stored curves of a line. Beyond `most` points, each is the mean of neighbours."""
        if not len(rows):
            return cls(np.zeros(0, np.int64), np.zeros(0, np.int64), {}, 0)
        owners = pc.list_parent_indices(rows["steps"].combine_chunks()).to_numpy()
        generations = rows["generation"].to_numpy()[owners]
        steps, values = (pc.list_flatten(rows[column]).to_numpy() for column in ("steps", "values"))
        steps = steps + _uncounted_steps(record, int(generations.max()))[generations]
        span = int(steps.max()) + 1
        keys, points = np.unique(generations * span + steps, return_inverse=True)
        count = min(most or len(keys), len(keys))
        groups = np.arange(len(keys)) * count // len(keys)
        ends = keys[groups.searchsorted(np.arange(count), "right") - 1]
        names = rows["name"].combine_chunks().dictionary_encode()
        codes, series = names.indices.to_numpy()[owners], dict[str, Any]()
        for code, name in enumerate(names.dictionary.to_pylist()):
            own = codes == code
            logged, places, sizes = np.unique(groups[points[own]], return_inverse=True, return_counts=True)
            series[name] = logged, np.bincount(places, values[own] / sizes[places])
        return cls(ends % span, ends // span, dict(sorted(series.items())), len(keys))

    def points(self) -> list[dict[str, Any]]:
        """Return each point's `step` and `generation`, and the names that were logged there."""
        places = zip(self.steps.tolist(), self.generations.tolist(), strict=True)
        points: list[dict[str, Any]] = [{"step": step, "generation": number} for step, number in places]
        for name, (logged, values) in self.series.items():
            for place, value in zip(logged.tolist(), values.tolist(), strict=True):
                points[place][name] = value
        return points

    @property
    def axis(self) -> tuple[str, Ids]:
        """The name and the values of what to draw them against. A line that does not train has one step."""
        stands_still = len(self.steps) > 1 and self.steps[0] == self.steps[-1]
        return ("generation", self.generations) if stands_still else ("step", self.steps)

    def finite(self) -> dict[str, list[tuple[int, float]]]:
        """Return by name the places on `axis` and the values, without those that are not finite."""
        _, along = self.axis
        return {
            name: [(int(x), float(y)) for x, y in zip(along[logged], values, strict=True) if np.isfinite(y)]
            for name, (logged, values) in self.series.items()
        }


def _uncounted_steps(record: Record, last: int) -> Ids:
    """Return by generation the earlier steps that a birth does not count, as it inherits no weights."""
    steps, inherits = np.zeros(last + 1, np.int64), np.zeros(last + 1, bool)
    periods = History(record, last).periods
    for period in periods:
        steps[period.first : period.last + 1] = period.config.development.steps
        inherits[period.first : period.last + 1] = period.config.population.inherit == "weights"
    steps[0] = periods[0].config.training_in(periods[0].config.founders).steps
    return np.where(inherits, 0, steps.cumsum() - steps)
