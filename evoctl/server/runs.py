"""The runs that a server offers."""

import asyncio
import hashlib
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fastapi import HTTPException
from fastapi.concurrency import run_in_threadpool

from ecology import InputError
from evo.errors import RunFailed
from evo.genealogy.queries import Genealogy, list_runs, open_genealogy

Status = dict[str, Any]


class Runs:
    def __init__(self, genealogies: Sequence[Genealogy], redis: str | None = None) -> None:
        """These runs; and with `redis`, all that it holds, also those that start later."""
        self._given = {genealogy.place: genealogy for genealogy in genealogies}
        self._ids = {place: genealogy.record.id for place, genealogy in self._given.items()}
        self._redis = redis
        self._from_redis: dict[str, Genealogy] = {}
        self._reopening = threading.Lock()

    def statuses(self) -> list[Status]:
        """A copied folder has its original's id. Each of the two then has a `key` of its own."""
        return [status for status, _ in self._all()]

    def find(self, run: str) -> Genealogy:
        """By id, key or name. Nothing that a request says is ever taken for a path."""
        if run in self._from_redis:
            return self._from_redis[run]
        if len(places := [place for place, run_id in self._ids.items() if run_id == run]) == 1:
            with suppress(InputError, RunFailed):
                if self._given[places[0]].record.id == run:
                    return self._given[places[0]]
        found = [(s, place) for s, place in self._all() if run in (s.get("key"), s["id"], s["name"])]
        if not found:
            raise HTTPException(404, f"There is no run {run!r:.100} here. /runs lists them.")
        if len(found) > 1:
            keys = ", ".join(status.get("key") or status["id"] for status, _ in found)
            raise InputError(f"several runs go by {run}; give one of these ids: {keys}")
        ((status, place),) = found
        if place:
            return self._given[place]
        return self._from_redis.setdefault(status["id"], open_genealogy(status["id"], self._redis))

    def _all(self) -> list[tuple[Status, str | None]]:
        """Each with its place, unless it is one of the Redis server's."""
        given = [(status, place) for place in self._given if (status := self._status(place))]
        copies = Counter(status["id"] for status, _ in given)
        for status, place in given:
            if copies[status["id"]] > 1:
                digest = hashlib.sha256(place.encode(errors="replace")).hexdigest()
                status["key"] = f"{status['id']}-{digest[:6]}"
        held: list[Status] = []
        try:
            held = list_runs(self._redis) if self._redis else []
        except InputError:
            if not given:  # Otherwise the folders are still there to be shown.
                raise
        return [*given, *((status, None) for status in held if status["id"] not in copies)]

    def _status(self, place: str) -> Status | None:
        """Of the run that is there now. One that is deleted must not hide the others."""
        with suppress(InputError, RunFailed):
            return self._given[place].status()
        with self._reopening, suppress(InputError, RunFailed):
            newer = self._given[place].reopened()
            self._given[place], self._ids[place] = newer, newer.record.id
            return newer.status()
        return None


@dataclass(frozen=True)
class Sized:
    """A run, and about how large it is."""

    genealogy: Genealogy
    generations: int
    individuals: int


class Sizes:
    """Clients that ask about a run at once share one look at it. Many looks would hold up short answers."""

    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._looks: dict[str, asyncio.Task[Sized]] = {}

    async def of(self, run: str) -> Sized:
        if run not in self._looks:
            self._looks[run] = asyncio.create_task(run_in_threadpool(self._look, run))
            self._looks[run].add_done_callback(lambda _: self._looks.pop(run))
        return await asyncio.shield(self._looks[run])

    def _look(self, run: str) -> Sized:
        genealogy = self._runs.find(run)
        return Sized(genealogy, *genealogy.size())
