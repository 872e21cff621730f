"""Who descends from whom, from the parent ids alone. Nothing recurses, so depth has no limit.

Ids count up by generation, and each parent belongs to the generation before its child's.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from evo.storage.individuals import NO_PARENT

Ids = NDArray[np.int64]
NOBODY = NO_PARENT


class Pedigree:
    def __init__(self, parents: Ids) -> None:
        self.parents = parents
        """By id; NOBODY for a founder."""

    def __len__(self) -> int:
        return len(self.parents)

    @cached_property
    def starts(self) -> list[int]:
        """Each generation's first id, and then the number of individuals."""
        # A generation ends where the first of its children is.
        newest_parent = np.maximum.accumulate(self.parents)
        starts = [0]
        while starts[-1] < len(self):
            starts.append(max(int(newest_parent.searchsorted(starts[-1])), starts[-1] + 1))
        return starts

    def generations(self) -> Iterator[slice]:
        return (slice(first, end) for first, end in pairwise(self.starts))

    @property
    def living(self) -> Ids:
        """The last generation."""
        return np.arange(self.starts[-2] if len(self) else 0, len(self))

    def line(self, individual: int) -> Ids:
        """From an individual back to its founder."""
        parents, line = self.parents.data, []  # A memoryview gives Python ints, and is quicker at that.
        while individual != NOBODY:
            line.append(individual)
            individual = parents[individual]
        return np.array(line, dtype=np.int64)

    def descendants(self, individual: int) -> Ids:
        inside = np.zeros(len(self), dtype=bool)
        inside[individual] = True
        for generation in self.generations():
            if generation.start > individual:
                inside[generation] = inside[self.parents[generation]]
                if not inside[generation].any():
                    break
        return np.flatnonzero(inside)[1:]

    def mrca(self, individuals: Sequence[int]) -> int | None:
        """The latest individual that is, or is an ancestor of, each of these."""
        if not individuals:
            return None
        parents, common = self.parents.data, individuals[0]
        joined = {common}
        for climber in individuals:
            while climber not in joined:
                # The higher id cannot be the other's ancestor, so it is the one to climb.
                if climber > common:
                    joined.add(climber)
                    climber = parents[climber]
                elif (common := parents[common]) == NOBODY:
                    return None
                else:
                    joined.add(common)
        return common

    def ancestry(self, individuals: Ids) -> Ids:
        """These individuals and all their ancestors, in ascending order."""
        parents, seen = self.parents.data, bytearray(len(self))
        for climber in individuals.tolist():
            while climber != NOBODY and not seen[climber]:
                seen[climber] = True
                climber = parents[climber]
        return np.flatnonzero(seen)

    def folded(self, tree: Ids, also: Sequence[int] = ()) -> tuple[Ids, Ids]:
        """A tree's founders, branch points and tips, and the nearest of them above each (or NOBODY).

        `tree` is ascending, and holds the ancestors of all that it holds. Those in `also` are kept too.
        """
        parents = self.parents[tree]
        children = np.bincount(parents[parents != NOBODY], minlength=len(self))[tree]
        kept = (children != 1) | (parents == NOBODY) | np.isin(tree, also)
        nearest = {NOBODY: NOBODY}
        for node, parent, stays in zip(tree.tolist(), parents.tolist(), kept.tolist(), strict=True):
            nearest[node] = node if stays else nearest[parent]
        return tree[kept], np.array([nearest[parent] for parent in parents[kept].tolist()], dtype=np.int64)

    @cached_property
    def founders(self) -> Ids:
        """Each individual's founder."""
        founders = np.arange(len(self))
        for generation in self.generations():
            if generation.start:
                founders[generation] = founders[self.parents[generation]]
        return founders

    def founder_counts(self) -> tuple[Ids, Ids, Ids]:
        """Generation, founder and number of descendants, wherever that number is above 0."""
        width = self.starts[1] if len(self) else 1
        generations = np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))
        pairs, counts = np.unique(generations * width + self.founders, return_counts=True)
        return pairs // width, pairs % width, counts

    def fixation(self) -> int | None:
        """The first generation that descends from one founder alone."""
        if not len(self):
            return None
        lowest, highest = (f.reduceat(self.founders, self.starts[:-1]) for f in (np.minimum, np.maximum))
        fixed = np.flatnonzero(lowest == highest)
        return int(fixed[0]) if fixed.size else None
