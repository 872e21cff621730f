"""Where individuals go in a drawing of the genealogy, so that no two lines cross."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

from evo.genealogy.pedigree import NOBODY, Ids, Pedigree
from evo.genealogy.statistics import Floats
from evoctl.report.curves import evenly

MAX_ROWS = 250


def heights(pedigree: Pedigree, islands: Ids | None = None) -> Floats:
    """By id, between 0 and 1. Within their island, children stand in the order of their parents."""
    height = np.empty(len(pedigree))
    for generation in pedigree.generations():
        size = generation.stop - generation.start
        above = height[pedigree.parents[generation]] if generation.start else np.zeros(size)
        order = (above if islands is None else above + islands[generation]).argsort(kind="stable")
        height[generation][order] = (np.arange(size) + 0.5) / size
    return height


@dataclass(frozen=True)
class Window:
    """Some consecutive generations. Of a large one, evenly spaced members and the winner's ancestor."""

    ids: Ids
    generations: Ids
    heights: Floats
    parent_heights: Floats
    """NaN for a founder."""
    surviving: NDArray[np.bool_]
    """Whether each is of the run's last generation, or has descendants there."""
    winning: NDArray[np.bool_]
    rows: int
    """The size of the largest generation."""

    @classmethod
    def of(
        cls,
        pedigree: Pedigree,
        winner: int,
        last: int,
        width: int,
        also: int | None = None,
        islands: Ids | None = None,
    ) -> Self:
        """`width` generations, or as many as there are, that end at `last` or as soon after it as can be.

        The line of the individual `also` is kept like the winner's.
        """
        height, starts = heights(pedigree, islands), pedigree.starts
        end = min(max(last + 1, width), len(starts) - 1)
        edges = np.array(starts[max(end - width, 0) : end + 1])
        line = pedigree.line(winner)
        members = [a + height[a:b].argsort()[evenly(b - a, MAX_ROWS)] for a, b in pairwise(edges)]
        kept = line if also is None else np.append(line, pedigree.line(also))
        ids = np.union1d(np.concatenate(members), kept[(edges[0] <= kept) & (kept < edges[-1])])
        parents = pedigree.parents[ids]
        return cls(
            ids=ids,
            generations=np.searchsorted(starts, ids, side="right") - 1,
            heights=height[ids],
            parent_heights=np.where(parents == NOBODY, np.nan, height[parents]),
            surviving=np.isin(ids, pedigree.ancestry(pedigree.living)),
            winning=np.isin(ids, line),
            rows=int(np.diff(edges).max()),
        )


def traced(pedigree: Pedigree, tips: Ids, generations: Ids) -> Ids:
    """[generation, tip]: each tip's ancestor in each of these generations, or NOBODY after the tip's own.

    The tips are reordered so that relatives are neighbours.
    """
    wanted, lines, climbers = set(generations.tolist()), [], tips
    for number, first in reversed(list(enumerate(pedigree.starts[:-1]))):
        born = climbers >= first
        if number in wanted:
            lines.append(np.where(born, climbers, NOBODY))
        climbers = np.where(born, pedigree.parents[climbers], climbers)
    return np.array(lines[::-1])[:, np.lexsort(lines)]
