"""The points that show a run's Pareto front."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from evo.genealogy.copies import without_copies
from evo.genealogy.pedigree import Ids
from evo.genealogy.snapshot import Snapshot
from evo.genealogy.statistics import Floats
from evoctl.report.curves import drawable, evenly
from evoctl.report.standing import compared_generations

MOST_POINTS = 1_000


@dataclass(frozen=True)
class Scatter:
    """Some individuals with their objectives: models on the front, and those whom one of these dominates."""

    ids: Ids
    on_front: NDArray[np.bool_]
    objectives: dict[str, Floats]
    """By the label of the objective's axis."""
    caption: str

    @classmethod
    def of(cls, run: Snapshot, chosen: int | None = None) -> Self | None:
        """It has the winner and `chosen`, unless their objectives cannot be compared with the others'."""
        if not run.objectives:
            return None
        values = {
            f"{name} ({way})": drawable(run.table, f"metric_{name}") for name, way in run.objectives.items()
        }
        is_known = np.asarray(np.isfinite(list(values.values())).all(0)) & ~run.members
        is_known[: run.pedigree.starts[run.comparable_since]] = False
        on_front = np.isin(np.arange(len(run.table)), run.front_rows["id"].to_numpy())
        marked = [one for one in (run.winner["id"], chosen) if one is not None and is_known[one]]
        front, dominated = run.front["id"].to_numpy(), np.flatnonzero(is_known & ~on_front)
        sample = [ids[evenly(len(ids), MOST_POINTS)] for ids in (front, dominated)]
        ids = np.union1d(np.concatenate(sample), np.array(marked, np.int64))
        drawn = len(without_copies(run.table.take(ids[on_front[ids]])))
        caption = _caption(run, (drawn, len(front)), (int((~on_front[ids]).sum()), len(dominated)))
        return cls(ids, on_front[ids], {label: own[ids] for label, own in values.items()}, " ".join(caption))


def _caption(run: Snapshot, front: tuple[int, int], dominated: tuple[int, int]) -> Iterator[str]:
    """Each pair has how many are drawn, and how many there are."""
    yield f"In {compared_generations(run)}, nobody dominates a model on the front."
    if run.comparable_since:
        yield "Earlier generations were evaluated on other cases, and are left out."
    for (drawn, count), kind in ((front, "models on the front"), (dominated, "dominated individuals")):
        if drawn < count:
            yield f"{drawn:,} of the {count:,} {kind} are drawn."
