"""Queries about which distinctions survive when complexity has a price."""

from itertools import pairwise

import numpy as np
from pydantic import Field

from ecology import paths
from ecology.decomposition import cell_masses, decompose, js_between
from ecology.divergence import binary_entropy, entropy, pairwise_hellinger
from ecology.errors import InputError
from ecology.geometry import separation_margin
from ecology.lattice import MAX_ENUMERATED_WORLDS, Lattice, is_unrounded
from ecology.model import Ecology, world_indices
from ecology.neighbours import (
    MAX_SPLIT_WORLDS,
    Distinction,
    classes_by_cell,
    strongest_split,
    thresholds,
    weakest_merge,
)
from ecology.partitions import Cells, named, ordered, quotient, resolve
from ecology.queries.base import (
    VALUE_WORK,
    Answer,
    Beta,
    Group,
    NonNegative,
    PartitionArgument,
    Query,
    Tolerance,
    enumeration_work,
    group_indices,
    group_names,
    pairs_work,
    pass_work,
    subsets_work,
)
from ecology.queries.losses import losses
from ecology.sampling import NOISE_ENTRIES, noise_floor


class Quotient(Query):
    """The classes of equal worlds: the simplest partition that loses nothing."""

    name = "quotient"
    tolerance: Tolerance = 0.0

    def work(self, ecology: Ecology) -> float:
        return pass_work(ecology) + (pairs_work(ecology) if self.tolerance else 0)

    def answer(self, ecology: Ecology) -> Answer:
        return losses(ecology, quotient(ecology, self.tolerance))


class Summary(Query):
    """The entropy floor, the quotient partition, and how firmly the worlds are separated."""

    name = "summary"
    tolerance: Tolerance = 0.0

    def work(self, ecology: Ecology) -> float:
        noise = 0 if ecology.counts is None else 8 * max(NOISE_ENTRIES, ecology.probs.size)
        return (3 if self.tolerance else 2) * pairs_work(ecology) + noise

    def answer(self, ecology: Ecology) -> Answer:
        classes = quotient(ecology, self.tolerance)
        merge = weakest_merge(ecology, classes)
        return {
            "worlds": ecology.worlds,
            "floor": ecology.floor,
            "quotient": named(ecology, classes),
            "classes": len(classes),
            "min_complexity": entropy(cell_masses(ecology, classes)),
            "max_complexity": entropy(ecology.prior),
            "max_excess": decompose(ecology, [list(range(len(ecology.worlds)))]).excess,
            "beta_min": merge and merge.beta,
            "first_merge": merge and named(ecology, merge.groups),
            "margin": separation_margin(pairwise_hellinger(ecology.probs, ecology.context_weights)),
            "noise": None if ecology.counts is None else noise_floor(ecology),
        }


class Split(Query):
    """What keeping two groups of worlds apart gains and costs, and the β up to which it pays."""

    name = "split"
    between: list[Group] = Field(min_length=2, max_length=2, description="Two worlds, or groups such as a,b.")
    beta: Beta = None

    def work(self, ecology: Ecology) -> float:
        return 2 * pass_work(ecology)

    def answer(self, ecology: Ecology) -> Answer:
        # A world cannot be on both sides.
        world_indices(ecology, (world for group in self.between for world in group_names(ecology, group)))
        groups = [group_indices(ecology, group) for group in self.between]
        gain, (first, second) = js_between(ecology, groups)[0], cell_masses(ecology, groups)
        mass, cost = float(first + second), float(binary_entropy(first, second))
        answer = {
            "between": named(ecology, groups),
            "mass": mass,
            "gain": gain,
            "cost": cost,
            "threshold": thresholds(gain, first, second),
        }
        if self.beta is not None:
            answer["advantage"] = mass * (gain - self.beta * cost)
        return answer


class Stability(Query):
    """The range of β in which no single split or merge improves a partition."""

    name = "stability"
    partition: PartitionArgument
    beta: Beta = None

    def work(self, ecology: Ecology) -> float:
        sizes = [len(parts) for parts in classes_by_cell(ecology, resolve(ecology, self.partition))]
        if max(sizes) > MAX_SPLIT_WORLDS:
            raise InputError(
                f"Trying every split of a cell is limited to {MAX_SPLIT_WORLDS} different worlds; "
                f"one cell has {max(sizes):,}."
            )
        splits = sum(subsets_work(ecology, size) for size in sizes)
        return pairs_work(ecology, len(sizes)) + splits

    def answer(self, ecology: Ecology) -> Answer:
        cells = resolve(ecology, self.partition)
        split, merge = strongest_split(ecology, cells), weakest_merge(ecology, cells)
        low, high = split.beta if split else 0.0, merge.beta if merge else np.inf
        return {
            "partition": named(ecology, cells),
            "stable": low <= high if self.beta is None else low <= self.beta <= high,
            "beta_low": low,
            "beta_high": high,
            "split": split and named(ecology, split.groups),
            "merge": merge and named(ecology, merge.groups),
        }


class Optimum(Query):
    """The partition with the least loss + β·complexity."""

    name = "optimum"
    beta: NonNegative = Field(description="The price of a nat of complexity.")

    def work(self, ecology: Ecology) -> float:
        return _search_work(ecology, whole_path=False) if 0 < self.beta < 1 else 2 * pass_work(ecology)

    def answer(self, ecology: Ecology) -> Answer:
        exact = not 0 < self.beta < 1 or paths.is_exact(ecology)
        return {"exact": exact} | losses(ecology, paths.optimum(ecology, self.beta), self.beta)


class Path(Query):
    """The best partition at every β, with what the local criterion predicts for each step."""

    name = "path"

    def work(self, ecology: Ecology) -> float:
        return _search_work(ecology, whole_path=True)

    def answer(self, ecology: Ecology) -> Answer:
        steps = paths.path(ecology)
        local = [None, *(_prediction(ecology, a.cells, a.next_merge, b.cells) for a, b in pairwise(steps))]
        return {
            "exact": paths.is_exact(ecology),
            "steps": [
                {
                    "beta": step.beta,
                    **_point(ecology, step.cells, step.excess, step.complexity),
                    "local": guess,
                }
                for step, guess in zip(steps, local, strict=True)
            ],
        }


class RateDistortion(Query):
    """The least excess within each budget of complexity."""

    name = "rate-distortion"

    def work(self, ecology: Ecology) -> float:
        if len(ecology.worlds) > MAX_ENUMERATED_WORLDS:
            return _search_work(ecology, whole_path=True)
        return enumeration_work(ecology) + len(ecology.worlds) ** 2 * pass_work(ecology)

    def answer(self, ecology: Ecology) -> Answer:
        if len(ecology.worlds) > MAX_ENUMERATED_WORLDS:
            method = "envelope" if paths.is_exact(ecology) else "greedy"
            points = [_point(ecology, s.cells, s.excess, s.complexity) for s in reversed(paths.path(ecology))]
        else:
            # A budget can make it worth parting equal worlds, so this search is over worlds, not classes.
            method, points = "enumeration", []
            lattice = Lattice(ecology, [[world] for world in range(len(ecology.worlds))])
            for cells in map(lattice.cells, lattice.frontier()):
                parts = decompose(ecology, cells)
                points.append(_point(ecology, cells, parts.excess, parts.complexity))
        return {"exact": method == "enumeration", "method": method, "points": points}


def _point(ecology: Ecology, cells: Cells, excess: float, complexity: float) -> Answer:
    return {"partition": named(ecology, cells), "complexity": complexity, "excess": excess}


def _prediction(ecology: Ecology, before: Cells, merge: Distinction | None, after: Cells) -> Answer | None:
    if merge is None:
        return None
    first, second = merge.groups
    expected = ordered([first + second, *(cell for cell in before if cell not in merge.groups)])
    return {"beta": merge.beta, "merge": named(ecology, merge.groups), "agrees": expected == after}


def _search_work(ecology: Ecology, whole_path: bool) -> float:
    masses = cell_masses(ecology, quotient(ecology))
    count = len(masses)
    listing = VALUE_WORK / 2 * count * len(ecology.worlds)
    if not paths.is_exact(ecology):
        return 2 * pairs_work(ecology, count) + count**3 / 20 + listing
    searches = 2 * count if whole_path else 1
    steps = count * pairs_work(ecology, count) + listing if whole_path else 2 * pass_work(ecology)
    return (
        subsets_work(ecology, count) + searches * 3.0**count * (2 if is_unrounded(masses) else 0.03) + steps
    )
