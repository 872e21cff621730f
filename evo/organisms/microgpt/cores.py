"""Calls into C on several cores at once. All the Python between them stays in the caller's thread."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import zip_longest

Chain = Iterator[Callable[[], None]]
"""Calls, of which each must have ended before the next is asked for."""


class Cores:
    def __init__(self, count: int, heartbeat: Callable[[], None]) -> None:
        self.count, self._heartbeat = count, heartbeat
        self._others = _threads(max(count - 1, 1))

    def run(self, chains: Sequence[Chain]) -> None:
        """After an interrupt the calls that have begun go on, so each must hold the memory that it uses."""
        for first in range(0, len(chains), self.count):
            for calls in zip_longest(*chains[first : first + self.count]):
                own, *others = filter(None, calls)
                handed = [(call, self._others.submit(call)) for call in others]
                try:
                    own()
                    for call, job in reversed(handed):
                        call() if job.cancel() else job.result()  # On a busy machine it may not have begun.
                finally:
                    for _, job in handed:
                        job.cancel()
                self._heartbeat()


@cache
def _threads(count: int) -> ThreadPoolExecutor:
    """Shared, as a process may open organism after organism, and nothing closes them."""
    return ThreadPoolExecutor(count, "kernel")
