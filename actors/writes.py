"""Learning that the checkpoints of a batch are stored, from the run's folder or from their maker.

A call costs about a millisecond of CPU, which tiny models notice where they share the selection actor's node.
There a look at the folder will do, as a file gets its name only once it is synced.
"""

import os
import time
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from actors.watch import PULSE_SECONDS, Monitor
from evo.engine.births import Birth, Outcome, Stored
from evo.errors import RunFailed
from evo.storage.run import weights_name

_BETWEEN_LOOKS = 0.004
_LOOKING = 0.04
"""Seconds. Then the maker is asked, who alone knows whether a write has failed."""

Written = Future[list[Stored]]


@dataclass
class _Sought:
    worker: Monitor
    tickets: list[int]
    stored: list[Stored]
    unseen: list[str]
    until: float


class Writes:
    def __init__(self) -> None:
        self._sought: dict[Written, _Sought] = {}
        self._asked: dict[Monitor, deque[Written]] = defaultdict(deque)
        """One for each of its calls `behind`."""
        self._births: dict[Monitor, Sequence[Birth]] = {}
        """Those that each is doing."""
        self._attempts: dict[int, Counter[int]] = {}
        """By generation and slot. An earlier attempt's file may have the same name, and other scores."""

    @property
    def patience(self) -> float:
        """The seconds that may pass until the next `look`."""
        return _BETWEEN_LOOKS if self._sought else PULSE_SECONDS

    def expect(self, worker: Monitor, births: Sequence[Birth]) -> None:
        """As it is handed these."""
        self._births[worker], generation = births, births[0].generation
        if births[0].is_individual:
            self._attempts = {key: own for key, own in self._attempts.items() if key >= generation - 1}
            self._attempts.setdefault(generation, Counter()).update(birth.slot for birth in births)

    def of(self, worker: Monitor, outcomes: Sequence[Outcome], folder: Path | None) -> Written:
        """`folder` is the run's, if this process sees the worker's files at once."""
        births = self._births.pop(worker)
        written, tickets = Written(), [birth.ticket for birth in births]
        stored = [outcome.stored for outcome in outcomes if outcome.stored]
        if folder and len(stored) == len(births) and all(map(self._is_only_attempt, births)):
            files = [
                f"{folder}/{weights_name(birth.generation, birth.slot, str(one.sha256))}"
                for birth, one in zip(births, stored, strict=True)
            ]
            self._sought[written] = _Sought(worker, tickets, stored, files, time.monotonic() + _LOOKING)
        else:
            self._ask(worker, tickets, written)
        return written

    def look(self) -> None:
        for written, sought in list(self._sought.items()):
            while sought.unseen and os.path.exists(sought.unseen[-1]):  # noqa: PTH110
                sought.unseen.pop()
            if not sought.unseen:
                del self._sought[written]
                written.set_result(sought.stored)
            elif time.monotonic() > sought.until:
                del self._sought[written]
                self._ask(sought.worker, sought.tickets, written)

    def take_answer(self, worker: Monitor) -> None:
        """To the first of its calls `behind`. Raises Lost."""
        written = self._asked[worker].popleft()
        try:
            stored = worker.answer_behind()
        except RunFailed as error:
            written.set_exception(error)
        else:
            written.set_result(stored)

    def forget(self, worker: Monitor) -> None:
        """What is not known to be stored by now never will be."""
        self._asked.pop(worker, None)
        self._births.pop(worker, None)
        self._sought = {key: sought for key, sought in self._sought.items() if sought.worker is not worker}

    def _is_only_attempt(self, birth: Birth) -> bool:
        return birth.is_individual and self._attempts.get(birth.generation, Counter())[birth.slot] == 1

    def _ask(self, worker: Monitor, tickets: list[int], written: Written) -> None:
        worker.ask_behind("stored", tickets)
        self._asked[worker].append(written)
