"""Runs from outside their drivers: listing, following and stopping them. None of this loads torch."""

import json
import os
import time
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from ecology import Ecology, InputError
from evo.engine.state import LoopState
from evo.errors import RunFailed
from evo.genealogy.queries import Genealogy, list_runs, open_genealogy
from evo.locations import Located, Location
from evo.storage import handover, individuals, task_secrets, times
from evo.storage.backends import lease
from evo.storage.backends.keeper import LeaseStatus
from evo.storage.run import ANSWERS, DRIVER_LOG, LOG, WARNING, StoredRun, absence
from evo.storage.status import status
from evo.storage.stores import open_store

_STOP_SECONDS = 120


def is_run(path: Located) -> bool:
    return StoredRun.exists(path)


def check_outside_runs(out: Path) -> None:
    """Raise InputError if writing the file `out` would change a run."""
    for folder in out.resolve().parents:
        if is_run(folder) and StoredRun(folder).holds(out):
            raise InputError(f"{out} is part of the run {folder}: choose another --out")


def write_file(file: Location, contents: bytes) -> None:
    """Something for people, such as a report, in a folder or a bucket."""
    open_store(file.parent).put(file.name, contents)


def read_file(file: Location) -> bytes | None:
    store = open_store(file.parent)
    if not store.exists(file.name):
        return None
    with store.open(file.name) as source:
        return bytes(source.read())


def remove_file(file: Location) -> None:
    open_store(file.parent).remove(file.name)


def described_change(change: Mapping[str, Any]) -> str:
    """An entry of a status's `changes`, or of a record's turns, in words."""
    text = partial(json.dumps, ensure_ascii=False)
    parts = [
        f"{key} = {text(value['to'])} (was {text(value['from'])})" for key, value in change["set"].items()
    ]
    if change["new_code"]:
        parts.append("updated code, on the data that was prepared at the start")
    if "forked_from" in change:
        how = ", ".join(parts) or "the same settings"
        return f"Forked from {change['forked_from']} at generation {change['generation'] - 1}, with {how}"
    return f"From generation {change['generation']}: {', '.join(parts)}"


def described_times(shares: Mapping[str, float]) -> str:
    """A status's `time_shares`, in words."""
    return ", ".join(f"{name} {share:.0%}" for name, share in shares.items())


class RunView:
    def __init__(self, path: Located) -> None:
        self._run, self._as_typed = StoredRun(path), path
        self.path, self.name = self._run.path, self._run.name
        self.id, self.config = self._run.record.id, self._run.config
        self.record = self._run.record
        self.poll_seconds = self._run.store.poll_seconds

    @property
    def driver_log(self) -> Path:
        return self._run.local_notes / DRIVER_LOG

    def secrets(self) -> dict[str, str]:
        """Return the variables that give another process the secrets of `[task]` that this one has."""
        exported = {name: value for name, value in os.environ.items() if name.startswith("EVO_TASK_")}
        return exported | {
            name: str(value) for name, value in task_secrets.of_run(self._run.record.id).items()
        }

    def hand_over(self, secret: str) -> str:
        """See `handover.leave`."""
        return handover.leave(self._run, secret)

    def take_over(self, token: str) -> str:
        return handover.take(self._run, token)

    def last_generation(self) -> int | None:
        """The last committed one, or None before the founders."""
        return individuals.last_generation(self._run)

    def generations(self, start: int = 0) -> Iterator[pa.Table]:
        """The rows of each committed generation from `start` on."""
        for block in individuals.blocks(self._run, start):
            yield from individuals.generations(block)

    def loop_state(self) -> LoopState:
        return LoopState.read(self._run)

    def notices(self, offset: int = 0) -> tuple[list[str], int]:
        """Return the warnings from this offset in the log on, and the offset after them."""
        return self._run.notices(offset)

    def log(self) -> str:
        """All notices, with their times and tracebacks."""
        return (read_file(self.path / LOG) or b"").decode(errors="replace")

    def warnings(self, offset: int = 0) -> tuple[list[str], int]:
        """The distinct warnings among those notices."""
        notices, offset = self.notices(offset)
        return list(dict.fromkeys(n.removeprefix(WARNING) for n in notices if n.startswith(WARNING))), offset

    def time_shares(self) -> dict[str, float] | None:
        return times.read(self._run).shares()

    def answers(self) -> dict[str, Any] | None:
        """The `answers` of the individual `id`, which was the best when the run last ended."""
        try:
            return json.loads(read_file(self.path / ANSWERS) or "null")  # type: ignore[no-any-return]
        except (json.JSONDecodeError, UnicodeDecodeError):  # Nothing depends on it.
            return None

    def ecology(self) -> Ecology:
        return self._run.ecology()

    def tau(self) -> float | None:
        return self._run.tau()

    def lease_status(self) -> LeaseStatus:
        return lease.lease_status(self._run)

    def await_free_lease(self) -> int:
        """The last epoch, once nobody writes the run. Raises InputError if somebody goes on doing so."""
        return lease.await_free_lease(self._run)

    def stop(self) -> dict[str, Any]:
        """Ask the run's driver to stop, wherever it is, and return the run's status once it has."""
        deadline = time.monotonic() + _STOP_SECONDS
        while (now := lease.confirmed_status(self._run)).state == "running":
            if time.monotonic() > deadline:
                raise RunFailed(f"{now.holder} has not stopped {self._as_typed} in {_STOP_SECONDS} s")
            lease.request_stop(self._run)
            time.sleep(self.poll_seconds / 5)
        return status(self._run)


DEPTH = 3
"""A study's runs under `runs/` lie this far down."""


def runs_in_folder(folder: Location) -> list[dict[str, Any]]:
    """Each one's status, `path`, `best_id`, `best_risk` and `goal`. An unreadable one has an `error`."""
    if not open_store(folder).exists(""):
        raise InputError(f"{folder} cannot be listed: {absence(folder)}")
    found = []
    for path in _found(folder, DEPTH):
        try:
            found.append(_described(open_genealogy(path)) | {"path": str(path)})
        except InputError as error:
            found.append({"name": path.name, "path": str(path), "state": "unreadable", "error": str(error)})
    return found


def runs_in_redis(url: str) -> list[dict[str, Any]]:
    found = []
    for listed in list_runs(url):
        try:
            found.append(_described(open_genealogy(listed["id"], url)))
        except InputError as error:
            found.append(listed | {"error": str(error)})
    return found


def _found(folder: Location, depth: int) -> Iterator[Location]:
    try:
        if StoredRun.exists(folder):
            yield folder
            return
        names = open_store(folder).list("") if depth else []
    except (NotADirectoryError, PermissionError):
        return
    for name in names:
        if not name.startswith("."):
            yield from _found(folder / name, depth - 1)


def _described(genealogy: Genealogy) -> dict[str, Any]:
    best, goal = genealogy.best() or {}, genealogy.record.config.selection.goal
    return genealogy.status() | {
        "best_id": best.get("id"),
        "best_risk": best.get("risk"),
        "goal": {"name": goal.name, "sign": goal.sign},
    }
