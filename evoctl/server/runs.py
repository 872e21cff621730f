"""The runs that a server offers."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from fastapi import HTTPException

from ecology import InputError
from evo.genealogy.queries import Genealogy, list_runs, open_genealogy


class Runs:
    def __init__(self, genealogies: Sequence[Genealogy], redis: str | None = None) -> None:
        """These runs; and with `redis`, all that it holds, also those that start later."""
        self._open = {genealogy.record.id: genealogy for genealogy in genealogies}
        self._named = list(self._open)
        self._redis = redis

    def statuses(self) -> list[dict[str, Any]]:
        found = list_runs(self._redis) if self._redis else []
        for run_id in self._named:
            with suppress(InputError):  # One deleted run must not hide the others.
                found.append(self._open[run_id].status())
        return found

    def find(self, run: str) -> Genealogy:
        """By id or by name. Nothing that a request says is ever taken for a path."""
        if run in self._open:
            return self._open[run]
        ids = [status["id"] for status in self.statuses() if run in (status["id"], status["name"])]
        if not ids:
            raise HTTPException(404, f"There is no run {run!r:.100} here. /runs lists them.")
        if len(ids) > 1:
            raise InputError(f"several runs are named {run}; give an id: {', '.join(ids)}")
        if ids[0] not in self._open:
            self._open[ids[0]] = open_genealogy(ids[0], self._redis)
        return self._open[ids[0]]
