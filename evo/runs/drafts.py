"""Removing a new run's folder if its start is refused, so that the corrected command can make it."""

from pathlib import Path
from types import TracebackType
from typing import Self

from ecology import InputError
from evo.locations import Location
from evo.storage import individuals
from evo.storage.backends import lease
from evo.storage.drafts import discard
from evo.storage.run import StoredRun


class DraftRuns:
    """If InputError ends the block, the added runs that have committed nothing of their own are removed."""

    def __init__(self) -> None:
        self._had_folder: dict[Location, bool] = {}

    def add(self, out: Location) -> None:
        """Call this before making a run in `out`. A run that is there already is never removed."""
        if not StoredRun.exists(out):
            self._had_folder[out.resolve()] = isinstance(out, Path) and out.exists()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if not isinstance(error, InputError):
            return
        for run in (StoredRun(out) for out in self._had_folder if StoredRun.exists(out)):
            start = run.record.origins[-1].generation if run.record.origins else None
            if individuals.last_generation(run) == start and lease.lease_status(run).released:
                discard(run, with_folder=not self._had_folder[run.path])
