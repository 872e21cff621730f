"""Evolving the runs of a study, with one progress display and at most one Ray start."""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

import evo
from ecology import InputError
from evo.storage import individuals
from evo.storage.folder import RunFolder
from evo.studies.running import Ended, Evolve, evolve_all, unfinished

_BAR_SECONDS, _LINE_SECONDS = 1.0, 30.0


@dataclass(frozen=True)
class Launch:
    workers: int | None = None
    address: str | None = None
    redis: str | None = None
    jobs: int = 1

    def __post_init__(self) -> None:
        if self.workers == 0 and self.address:
            raise InputError("--workers 0 runs without Ray, so it cannot have an --address")

    def evolve(self, runs: Sequence[Path], report: Callable[[Ended], None] = lambda ended: None) -> None:
        """Finish the runs that are not finished. Raises RunFailed at the end if any is left."""
        waiting = [RunFolder(path) for path in unfinished(runs)]
        if not waiting:
            return
        as_typed = {run.resolve(): run for run in runs}
        left: list[Ended] = []
        with _Display(waiting, len(runs)).showing() as display:

            def ended(ending: Ended) -> None:
                report(ending)
                display.ended(ending)
                if ending.state != "finished":
                    left.append(ending)

            ray, evolve = self._engine(waiting)
            with ray:
                paths = [as_typed[run.path] for run in waiting]
                evolve_all(paths, evolve, ended, jobs=self._jobs(waiting), remote=self.workers != 0)
        if left:
            first = left[0]
            raise evo.RunFailed(
                f"{len(left)} of {len(runs)} runs did not finish, and the same command goes on with them; "
                f"{first.run} {first.state}: {first.error or 'somebody asked it to'}"
            )

    def _jobs(self, runs: Sequence[RunFolder]) -> int:
        """No more than the cluster has room for, as a run that waits long for its workers fails."""
        if self.workers == 0 or self.jobs == 1:
            return self.jobs
        from actors.placement import Demand, live_nodes

        nodes = live_nodes()
        demands = [Demand.of(run.config, self.workers or 1, nodes) for run in runs]
        return min(self.jobs, *(demand.room(nodes) // (demand.workers or 1) for demand in demands))

    def _engine(self, runs: Sequence[RunFolder]) -> tuple[AbstractContextManager[None], Evolve]:
        if self.workers == 0:
            return nullcontext(), partial(evo.evolve, redis=self.redis)
        import actors

        jobs = min(self.jobs, len(runs))
        # By default a run takes all the room there is, and would leave none for the next.
        workers = self.workers or (1 if jobs > 1 else None)
        configs = [run.config for run in runs]
        cpus = workers and jobs * max(min(workers, c.population.size) * c.resources.threads for c in configs)
        gpus = 0 if all(config.resources.device == "cpu" for config in configs) else None
        evolve = partial(actors.evolve, workers=workers, address=self.address, redis=self.redis)
        return actors.cluster(self.address, cpus=cpus, gpus=gpus), evolve


class _Display:
    """A line for each run that ends, and between them a bar, or off a terminal an occasional line."""

    def __init__(self, waiting: Sequence[RunFolder], total: int) -> None:
        self._waiting = {run.path: run for run in waiting}
        self._total = total
        self._generations = sum(run.config.generations + 1 for run in waiting)
        self._console = Console(stderr=True, soft_wrap=True, markup=False, highlight=False, emoji=False)
        self._before, self._started = self._committed(), time.monotonic()

    @contextmanager
    def showing(self) -> Iterator["_Display"]:
        self._console.print(f"{len(self._waiting)} of {self._total} runs to evolve.")
        done = threading.Event()
        thread = threading.Thread(target=self._follow, args=(done,), daemon=True)
        thread.start()
        try:
            yield self
        finally:
            done.set()
            thread.join()

    def ended(self, ending: Ended) -> None:
        self._waiting.pop(ending.run.resolve())
        cause = f": {ending.error}" if ending.error else ""
        self._console.print(
            f"[{self._total - len(self._waiting)}/{self._total}] {ending.run} {ending.state} "
            f"after {timedelta(seconds=round(ending.seconds))}{cause}"
        )

    def _committed(self) -> int:
        """Generations. A run that has ended counts in full."""
        committed = self._generations
        for run in list(self._waiting.values()):
            last = individuals.last_generation(run)
            committed -= run.config.generations - (-1 if last is None else last)
        return committed

    def _follow(self, done: threading.Event) -> None:
        live = sys.stderr.isatty()
        columns = TextColumn("{task.description}", markup=False), BarColumn()
        bar = Progress(*columns, console=self._console, transient=True, auto_refresh=False)
        task = bar.add_task("starting", total=self._generations)
        with bar if live else nullcontext():
            while not done.wait(_BAR_SECONDS if live else _LINE_SECONDS):
                with suppress(InputError, OSError):  # The run itself reports trouble with its folder.
                    committed = self._committed()
                    text = f"{committed} of {self._generations} generations{self._time_left(committed)}"
                    if live:
                        bar.update(task, description=text, completed=committed, refresh=True)
                    else:
                        self._console.print(text)

    def _time_left(self, committed: int) -> str:
        if committed - self._before < 2:
            return ""
        pace = (time.monotonic() - self._started) / (committed - self._before)
        return f", about {timedelta(seconds=math.ceil(pace * (self._generations - committed)))} left"
