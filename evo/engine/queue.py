"""The order in which a worker takes births: the longest first, and of those, one whose parent it has."""

import math
from collections import deque
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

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
