"""The order in which a worker takes births: the longest first, and of those, one whose parent it has."""

import math
from collections import deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np

from evo.engine.births import Birth
from evo.population.traits import Trait

Item = TypeVar("Item")

_ALIKE = 1.2
"""Births whose lengths are within this ratio count as equally long."""


class Queue(Generic[Item]):
    def __init__(self, entries: Iterable[tuple[Item, float, Hashable]] = ()) -> None:
        """Each entry is an item, its length up to 1, and the worker that holds its parent or None."""
        self._ranks: dict[int, dict[Hashable, deque[Item]]] = {}
        for item, length, holder in entries:
            self._line(int(-math.log(length, _ALIKE)), holder).append(item)

    def __bool__(self) -> bool:
        return bool(self._ranks)

    def put_first(self, items: Iterable[Item]) -> None:
        for item in items:
            self._line(-1, None).append(item)

    def suits(self, worker: Hashable) -> bool:
        """Whether the worker holds the parent of one of the longest."""
        return bool(self._ranks) and worker in self._ranks[min(self._ranks)]

    def take(self, worker: Hashable, count: int) -> list[Item]:
        taken: list[Item] = []
        while self._ranks and len(taken) < count:
            lines = self._ranks[rank := min(self._ranks)]
            holder, end = _next_for(worker, lines)
            taken.append(lines[holder].pop() if end else lines[holder].popleft())
            if not lines[holder]:
                del lines[holder]
            if not lines:
                del self._ranks[rank]
        return taken

    def peek(self, worker: Hashable) -> Item | None:
        """What the worker would take next."""
        if not self._ranks:
            return None
        lines = self._ranks[min(self._ranks)]
        holder, end = _next_for(worker, lines)
        return lines[holder][end]

    def _line(self, rank: int, holder: Hashable) -> deque[Item]:
        return self._ranks.setdefault(rank, {}).setdefault(holder, deque())


def _next_for(worker: Hashable, lines: dict[Hashable, deque[Item]]) -> tuple[Hashable, int]:
    """A line and its end: the worker's own, then nobody's, then the back of the longest."""
    if worker in lines or None in lines:
        return worker if worker in lines else None, 0
    return max(lines, key=lambda holder: len(lines[holder])), -1


_REMEMBERED = 256
_RIDGE = 0.01
_SHORTEST = 1e-6


class Durations:
    """Predicts how long births will take, by a ridge regression of the time's logarithm on their traits."""

    def __init__(self, traits: Mapping[str, Trait]) -> None:
        self._traits = traits
        self._observed = 0
        self._table = np.zeros(0)
        """A ring of rows, each the logarithm of a birth's time and then its features."""

    def observe(self, birth: Birth, seconds: float) -> None:
        if birth.is_individual and birth.role != "elite":
            row = [math.log(max(seconds, _SHORTEST)), *self._features(birth)]
            if not self._observed:
                self._table = np.zeros((_REMEMBERED, len(row)))
            self._table[self._observed % _REMEMBERED] = row
            self._observed += 1

    def relative(self, births: Sequence[Birth]) -> list[float]:
        """Positive numbers in proportion to the expected times. An elite does not train."""
        logs = np.zeros(len(births))
        if self._observed:
            times, seen = self._table[: self._observed, 0], self._table[: self._observed, 1:]
            seen = seen - seen.mean(0)
            slopes = np.linalg.solve(seen.T @ seen + _RIDGE * np.eye(seen.shape[1]), seen.T @ times)
            logs = np.array([self._features(birth) for birth in births]) @ slopes
        lengths = np.maximum(np.exp(logs - logs.max()), _SHORTEST).tolist()
        return [_SHORTEST if b.role == "elite" else x for b, x in zip(births, lengths, strict=True)]

    def _features(self, birth: Birth) -> list[float]:
        features = [float(birth.role == "founder")]
        for name, trait in self._traits.items():
            value = birth.traits[name]
            features += [float(value == choice) for choice in trait.choices or ()]
            if isinstance(value, int | float):
                span = [end for end in trait.choices or trait.bounds if isinstance(end, int | float)]
                features.append(_position(value, min(span), max(span)))
        return features


def _position(value: float, low: float, high: float) -> float:
    """Return the value's position in its range from 0 to 1, on a log scale where that is defined."""
    if min(low, value) > 0:
        value, low, high = map(math.log, (value, low, high))
    return (value - low) / (high - low) if 0 < high - low < math.inf else 0
