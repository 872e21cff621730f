"""What the caller of `evolve` sees of a run: progress, warnings, a callback, a tracker and the report."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from evo.errors import RunFailed, StoreUnreachable, warn
from evo.locations import Location
from evo.runs.progress import following
from evo.runs.status import RunView

OnGeneration = Callable[[pa.Table], object]


@dataclass(frozen=True)
class Watch:
    catch_up: Callable[[], None]
    """Raises the run's new warnings, and passes its new generations to the callback.

    The driver calls it in the caller's thread, and never within a birth, whose generators it could move.
    """
    show_progress: Callable[[], None]
    """Shows the progress at once, so that the next notice comes after it."""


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


class _Forgiving:
    """A stream that, at its first error, has its descriptor lead nowhere: so it does for child processes."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._stream, name)
        return _Forgiving(found) if name == "buffer" else found

    def write(self, text: Any) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def writelines(self, lines: Any) -> None:
        self._attempt(self._stream.writelines, lines)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[..., object], *arguments: object) -> None:
        try:
            action(*arguments)
        except OSError:
            with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def forgiving_output() -> Iterator[None]:
    if isinstance(sys.stdout, _Forgiving) or threading.current_thread() is not threading.main_thread():
        yield
        return
    before = sys.stdout, sys.stderr
    # A stream that was closed when the process began is None.
    forgiving: list[Any] = [_Forgiving(stream or Path(os.devnull).open("w")) for stream in before]  # noqa: SIM115
    sys.stdout, sys.stderr = forgiving
    try:
        yield
    finally:
        sys.stdout, sys.stderr = before
        for stream in forgiving:  # Python's own last flush would change the exit status.
            stream.flush()
