"""The runs in a folder or on a Redis server, each with its best individual."""

from collections.abc import Iterator
from typing import Any

from ecology import InputError
from evo.genealogy.queries import Genealogy, list_runs, open_genealogy
from evo.locations import Location
from evo.storage.run import StoredRun, absence
from evo.storage.stores import open_store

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
    for status in list_runs(url):
        try:
            found.append(_described(open_genealogy(status["id"], url)))
        except InputError as error:
            found.append(status | {"error": str(error)})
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
