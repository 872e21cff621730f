"""What the caller of `evolve` sees of a run: progress, warnings, a callback, a tracker and the report."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import pyarrow as pa

from evo.errors import RunFailed, StoreUnreachable, warn
from evo.locations import Location
from evo.runs.progress import following
from evo.runs.view import RunView

OnGeneration = Callable[[pa.Table], object]


@dataclass(frozen=True)
class Watch:
    catch_up: Callable[[], None]
    """Raises the run's new warnings, and passes its new generations to the callback.

    The driver calls it in the caller's thread, and never within a birth, whose generators it could move.
    """
    show_progress: Callable[[], None]
    """At once, so that the next notice comes after it."""


@dataclass(frozen=True)
class Observers:
    progress: bool = False
    on_generation: OnGeneration | None = None
    track: str | None = None
    report: bool = False

    @contextmanager
    def watching(self, path: Location, total: int | None) -> Iterator[Watch]:
        run = RunView(path)
        last, logged = run.last_generation(), run.notices()[1]
        upcoming, warned = 0 if last is None else last + 1, set()

        def catch_up() -> None:
            nonlocal upcoming, logged
            try:
                tables = list(run.generations(upcoming)) if self.on_generation else []
                messages, logged = run.warnings(logged)
            except StoreUnreachable:  # The run itself waits out an outage, or reports it.
                return
            for message in (message for message in messages if message not in warned):
                warned.add(message)
                warn(message)
            if self.on_generation:
                for table in tables:
                    upcoming += 1
                    self.on_generation(table)

        total = run.config.generations if total is None else total
        with following(run, total) if self.progress else nullcontext(lambda: None) as show_progress:
            try:
                yield Watch(catch_up, show_progress)
            except RunFailed:
                catch_up()
                raise
            catch_up()

    def finished(self, path: Location) -> None:
        if self.report:
            # The report belongs to the command line, and its own process leaves matplotlib's state alone.
            command = [sys.executable, "-P", "-m", "evoctl", "report", str(path.resolve())]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if done.returncode:  # The run is whole without it.
                warn(f"the report was not written: {done.stderr.strip().rpartition(chr(10))[2]}")
