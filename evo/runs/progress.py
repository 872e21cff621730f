"""Showing a run's generations as they are committed."""

import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import numpy as np
import pyarrow as pa
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from ecology import InputError
from evo.errors import RunFailed
from evo.genealogy.averages import average, finite_risks
from evo.runs.status import RunView
from evo.storage.record import Record
from evo.storage.run import WARNING

_TRAITS_SHOWN = 6


class Display:
    """A line per generation on stderr, and on a terminal a bar below them."""

    def __init__(self, record: Record, total: int) -> None:
        self._record, config = record, record.config
        self._total, self._traits, self._goal = total, config.traits, config.selection.goal
        self._commits: deque[float] = deque(maxlen=20)
        self._console = Console(stderr=True, soft_wrap=True, markup=False, highlight=False, emoji=False)
        columns = TextColumn("{task.description}", markup=False), BarColumn()
        self._bar = Progress(
            *columns,
            console=self._console,
            transient=True,
            disable=not sys.stderr.isatty(),
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("starting", total=None)

    def __enter__(self) -> "Display":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def notice(self, text: str) -> None:
        self._console.print(text)

    def generation(self, table: pa.Table) -> None:
        number, risks = table["generation"][0].as_py(), finite_risks(table)
        self._commits.append(table["time_committed"][0].as_py())
        place = f"generation {number}/{self._total}"
        name, sign = self._goal.name, self._goal.sign
        if self._record.has_members_at(number):  # Its traits are constant, and no member is the best.
            members = finite_risks(table.slice(1))
            mean = f" (members' mean {sign * members.mean():.4f})" if len(members) else ""
            parts = [place, f"centre's {name} {sign * table['risk'][0].as_py():.4f}{mean}"]
        else:
            among = " against each other" if self._record.config.evaluation.opponents else ""
            parts = [place, f"{name}{among} {sign * risks.mean():.4f} (best {sign * risks.min():.4f})"]
            parts += [
                f"{key} {average(table, key, trait)[1]}"
                for key, trait in list(self._traits.items())[:_TRAITS_SHOWN]
            ]
        if len(risks) < len(table):
            parts.append(f"{len(table) - len(risks)} without a finite {name}")
        times, generations = np.unique(self._commits, return_counts=True)  # A commit may have several.
        if len(times) > 1 and number < self._total:
            # A pause or a restart says little of the rest. The last commit may not have come whole.
            paces = np.diff(times) / generations[1:]
            pace = float(np.median(paces[:-1] if len(paces) > 1 else paces))
            parts.append(f"{timedelta(seconds=math.ceil(pace * (self._total - number)))} left")
        self._console.print("  ".join(parts))
        self._bar.update(self._task, description=place, total=self._total + 1, completed=number + 1)


@contextmanager
def following(run: RunView, total: int) -> Iterator[Callable[[], None]]:
    """Show the generations and the notices that reach a run folder while the block lasts.

    Of those that one look finds, the notices come first. It yields a function that takes a look at once.
    """
    done, looking = threading.Event(), threading.Lock()
    last = run.last_generation()
    upcoming = 0 if last is None else last + 1
    _, logged = run.notices()

    def look() -> None:
        nonlocal upcoming, logged
        with looking, suppress(InputError, OSError, RunFailed):  # The run reports trouble with its folder.
            notices, logged = run.notices(logged)
            for text in notices:
                if not text.startswith(WARNING):  # The driver raises those as warnings.
                    display.notice(text)
            for table in run.generations(upcoming):
                display.generation(table)
                upcoming += 1

    def follow() -> None:
        finished = False
        while not finished:
            finished = done.wait(run.poll_seconds / 2)
            started = time.monotonic()
            look()
            done.wait(10 * (time.monotonic() - started))  # A large table must not keep a core busy.

    with Display(run.record, total) as display:
        thread = threading.Thread(target=follow, daemon=True)
        thread.start()
        try:
            yield look
        finally:
            done.set()
            thread.join()
