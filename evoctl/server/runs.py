"""The runs that a server offers."""

import asyncio
import hashlib
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from fastapi import HTTPException
from fastapi.concurrency import run_in_threadpool

from ecology import InputError
from evo.errors import RunFailed
from evo.genealogy.queries import Genealogy, list_runs, open_genealogy

Status = dict[str, Any]

PATIENCE_SECONDS = 4
"""So long does the list of runs wait for a Redis server or a bucket. The page waits twice as long."""


def is_unreachable(error: BaseException) -> bool:
    """Whether a store did not answer, as opposed to one that lacks what was asked for."""
    return isinstance(error, RunFailed) or type(error.__cause__).__module__.startswith("redis.")


class _Given:
    """A place that was named at the start, and whichever run is there now."""

    def __init__(self, genealogy: Genealogy) -> None:
        self.genealogy, self.id, self.place = genealogy, genealogy.record.id, genealogy.place
        self.name = self.place.rpartition("/")[2]
        self.former_keys: list[str] = []
        self.has_key = False
        """Once a copy has shared its id, it keeps a key of its own, so that its address stays the same."""
        self._reopening = threading.Lock()

    @property
    def key(self) -> str:
        digest = hashlib.sha256(self.place.encode(errors="replace")).hexdigest()
        return f"{self.id}-{digest[:6]}" if self.has_key else self.id

    def statuses(self) -> list[Status]:
        """Return the status of the run that is there, or none if it has been deleted."""
        for read in (self.genealogy.status, self._reopened_status):
            try:
                status = read()
            except InputError as error:
                if is_unreachable(error):
                    raise
            else:
                self.name = status["name"]
                return [status]
        return []

    def _reopened_status(self) -> Status:
        with self._reopening:
            newer = self.genealogy.reopened()
            if (run_id := newer.record.id) != self.id:
                self.former_keys.append(self.key)
            self.genealogy, self.id = newer, run_id
        return newer.status()


class _Source:
    """Where statuses come from. One across the network is asked in a thread, so that it holds up no other."""

    def __init__(self, read: Callable[[], list[Status]], name: str, is_remote: bool) -> None:
        self._read, self._name, self._is_remote = read, name, is_remote
        self._pending: tuple[Future[list[Status]], float] | None = None
        self._asking = threading.Lock()

    def ask(self) -> Callable[[], list[Status]]:
        """Return a function that gives the statuses, or raises RunFailed or InputError."""
        if not self._is_remote:
            return self._read
        with self._asking:  # A server that hangs is asked once, however many clients wait for it.
            if self._pending is None or self._pending[0].done():
                self._pending = Future(), time.monotonic() + PATIENCE_SECONDS
                threading.Thread(target=self._fill, args=self._pending[:1], daemon=True).start()
            future, deadline = self._pending

        def answer() -> list[Status]:
            try:
                return future.result(max(deadline - time.monotonic(), 0))
            except TimeoutError:
                raise RunFailed(f"{self._name} does not answer") from None

        return answer

    def _fill(self, future: Future[list[Status]]) -> None:
        try:
            future.set_result(self._read())
        except Exception as error:
            future.set_exception(error)


@dataclass
class Listing:
    runs: list[tuple[Status, _Given | None]] = field(default_factory=list)
    """Each with its place, unless it is one of the Redis server's."""
    unreachable: list[tuple[str, _Given | None]] = field(default_factory=list)
    """Why each place, or the Redis server, could not be read."""


class Runs:
    def __init__(self, genealogies: Sequence[Genealogy], redis: str | None = None) -> None:
        """These runs; and with `redis`, all that it holds, also those that start later."""
        self._given = list({genealogy.place: _Given(genealogy) for genealogy in genealogies}.values())
        self._sources: dict[_Given | None, _Source] = {
            given: _Source(given.statuses, given.place, "://" in given.place) for given in self._given
        }
        if redis:
            self._sources[None] = _Source(lambda: list_runs(redis), "The Redis server", is_remote=True)
        self._redis = redis
        self._from_redis: dict[str, Genealogy] = {}

    def listing(self) -> Listing:
        """Return the runs that can be read now. One that is deleted or does not answer hides no other."""
        listing = Listing()
        for given, answer in [(given, source.ask()) for given, source in self._sources.items()]:
            try:
                statuses = answer()
            except (InputError, RunFailed) as error:
                listing.unreachable.append((str(error), given))
            else:
                # Redis comes last. Its copy of a run that is also served from its folder is left out.
                served = set() if given else {status["id"] for status, _ in listing.runs}
                listing.runs += [(dict(one), given) for one in statuses if one["id"] not in served]
        self._tell_apart(listing.runs)
        return listing

    def find(self, run: str) -> Genealogy:
        """By id, key or name. Nothing that a request says is ever taken for a path."""
        if run in self._from_redis:
            return self._from_redis[run]
        if len(places := [given for given in self._given if run in (given.id, given.key)]) == 1:
            try:
                if places[0].genealogy.record.id == places[0].id:
                    return places[0].genealogy
            except InputError as error:
                if is_unreachable(error):
                    raise
        listing = self.listing()
        found = [(s, given) for s, given in listing.runs if run in (s.get("key"), s["id"], s["name"])]
        if not found:
            for problem, given in listing.unreachable:
                if given is None or run in (given.id, given.key, given.name):
                    raise RunFailed(problem)
            raise HTTPException(404, f"There is no run {run!r:.100} here. /runs lists them.")
        if len(found) > 1:
            keys = ", ".join(f"{s.get('key', s['id'])} ({s.get('label', s['name'])})" for s, _ in found)
            raise InputError(f"several runs go by {run}; give one of these ids: {keys}")
        ((status, given),) = found
        if given:
            return given.genealogy
        return self._from_redis.setdefault(status["id"], open_genealogy(status["id"], self._redis))

    def _tell_apart(self, runs: list[tuple[Status, _Given | None]]) -> None:
        """Add a `key` where ids are shared, a `label` where names are, and what a new run `replaces`."""
        ids, places = Counter(given.id for given in self._given), defaultdict(list)
        for one in self._given:  # Also the deleted ones, so that the others keep their labels.
            one.has_key |= ids[one.id] > 1
            places[one.name].append(one.place)
        in_redis = Counter(status["name"] for status, given in runs if given is None)
        for status, given in runs:
            name = status["name"]
            if given and given.has_key:
                status["key"] = given.key
            if given and given.former_keys:
                status["replaces"] = list(given.former_keys)
            if len(places[name]) + in_redis[name] > 1:
                path = given.place if given and given.place.endswith(f"/{name}") else None
                status["label"] = _tail(path, places[name]) if path else f"{name} (Redis, {status['id']})"


def _tail(place: str, places: Sequence[str]) -> str:
    """Return the last folders of a place: at least two, and as many as tell it from the other places."""
    parts = place.split("/")
    tails = ("/".join(parts[-count:]) for count in range(2, len(parts)))
    return next((tail for tail in tails if sum(other.endswith(f"/{tail}") for other in places) == 1), place)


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
