"""Where and how runs are evolved: the options that say so, and launching one run or those of a study.

Commands import this to define their options, so all that is slow to import waits until a method needs it.
"""

import inspect
import json
import os
import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import TYPE_CHECKING, Annotated, Any

import typer

import evo
from ecology import InputError
from evo.errors import warn
from evo.locations import Location
from evo.runs.tracking import TrackerName
from evoctl.interruption import stopping_on_signals
from evoctl.options import Redis, declare_parameters, parser
from evoctl.output import say
from evoctl.report import has_report, write_report

if TYPE_CHECKING:
    from evo.runs.status import RunView
    from evo.studies.runner import RunResult


def _workers(given: str) -> int | tuple[int, int]:
    if not (numbers := re.fullmatch(r"(\d+)(?::(\d+))?", given.strip())):
        raise InputError(f"--workers takes a number or MIN:MAX, not {given!r}")
    least, most = int(numbers[1]), numbers[2] and int(numbers[2])
    if most is not None and int(most) < max(least, 1):
        raise InputError(f"in --workers {given}, MAX must be at least MIN, and at least 1")
    return least if most is None else (least, int(most))


Workers = Annotated[
    Any,
    typer.Option(
        metavar="N|MIN:MAX",
        parser=parser(_workers),
        help="Lineage actors; 0 is in-process, without Ray. MIN:MAX starts with MIN, and asks Ray's "
        "autoscaler for MAX. Default: one per GPU, or per core.",
    ),
]
Address = Annotated[
    str | None,
    typer.Option(
        metavar="RAY",
        help="A cluster: auto, HOST:PORT, or with --detach http://HOST:8265. Default: a private Ray.",
    ),
]
Detach = Annotated[bool, typer.Option("--detach", help="Return at once, and let the run go on.")]
Jobs = Annotated[
    int, typer.Option(min=1, help="Runs at once, each with 1 worker unless --workers says otherwise.")
]
Track = Annotated[
    TrackerName | None,
    typer.Option(help="Also send the config, each generation's scalars and the winner there."),
]
Command = Callable[..., None]


@dataclass(frozen=True)
class Launch:
    """Each field is an option of the commands that `with_launch` decorates."""

    jobs: Jobs = 1
    workers: Workers = None
    address: Address = None
    redis: Redis = None
    track: Track = None
    detach: Detach = False

    def __post_init__(self) -> None:
        if self.workers == 0 and self.address:
            raise InputError("--workers 0 runs without Ray, so it cannot have an --address")
        if self.track:
            from evo.runs.tracking.process import check_installed

            check_installed(self.track)

    def start(self, out: Location, create: Callable[[], Location]) -> None:
        """Make a run in `out` and evolve it. Its folder is removed if its start is refused."""
        from evo.runs.drafts import DraftRuns

        with stopping_on_signals(), DraftRuns() as drafts:
            drafts.add(out)
            create()
            self.resume(out)

    def resume(self, path: Location, generations: int | None = None) -> None:
        """Evolve one run with a progress display and a closing summary, or hand it to a detached driver."""
        from evo.runs.status import RunView
        from evoctl.detaching import HANDOVER, REDIS_URL
        from evoctl.summary import closing_summary

        run = RunView(path)
        if self.detach:
            self._detach(run, path, generations)
            return
        logged, token = run.notices()[1], os.environ.pop(HANDOVER, None)
        secrets = json.loads(run.take_over(token)) if token else {}
        driver = replace(self, redis=secrets.pop(REDIS_URL, self.redis))._driver()
        os.environ.update(secrets)
        try:
            state = driver(path, generations=generations, progress=True)
        except KeyboardInterrupt:
            say(closing_summary(path, "stopped", None, logged))
            raise
        report = _report(path) if state == "finished" or has_report(path) else None
        say(closing_summary(path, state, report, logged))

    def finish_all(
        self, runs: Sequence[Location], report: "Callable[[RunResult], None]" = lambda result: None
    ) -> None:
        """Evolve the unfinished runs on at most one Ray. Raises RunFailed at the end if any is left."""
        from evo.runs.status import RunView
        from evo.studies.runner import evolve_all, unfinished
        from evoctl.study_progress import StudyDisplay

        paths = unfinished(runs)
        if not paths:
            return
        waiting, left = [RunView(path) for path in paths], []
        jobs = min(self.jobs, len(paths))
        # By default a run takes all the room there is, and would leave none for the next.
        each = replace(self, jobs=jobs, workers=1 if self.workers is None and jobs > 1 else self.workers)
        with StudyDisplay(waiting, len(runs)).showing() as display, each._shared_ray(waiting):

            def ended(result: "RunResult") -> None:
                report(result)
                display.ended(result)
                if result.state != "finished":
                    left.append(result)

            evolve_all(paths, each._driver(), ended, jobs=each._room(waiting), remote=self.workers != 0)
        for path in filter(has_report, paths):  # It would tell of the run as it was.
            _report(path)
        if left:
            first = left[0]
            raise evo.RunFailed(
                f"{len(left)} of {len(runs)} runs did not finish, and the same command goes on with them; "
                f"{first.run} {first.state}: {first.error or 'somebody asked it to, or stopping.hours did'}"
            )

    def _driver(self) -> Callable[..., Any]:
        """`evo.evolve` or `actors.evolve`, with these options."""
        if self.workers == 0:
            return partial(evo.evolve, redis=self.redis, track=self.track)
        import actors

        return partial(
            actors.evolve, workers=self.workers, address=self.address, redis=self.redis, track=self.track
        )

    def _detach(self, run: "RunView", as_typed: Location, generations: int | None) -> None:
        from evo.runs.advice import config_warnings
        from evoctl.detaching import detach

        for message in config_warnings(run.config):  # The driver's own go to its log.
            warn(message)
        workers = "{}:{}".format(*self.workers) if isinstance(self.workers, tuple) else self.workers
        options = {"--workers": workers, "--generations": generations, "--track": self.track}
        given = [f"{flag}={value}" for flag, value in options.items() if value is not None]
        driver = detach(run, ["resume", str(run.path), *given], self.address, self.redis, self.workers != 0)
        quoted = shlex.quote(str(as_typed))
        say(f"{as_typed} goes on in {driver}.")
        say(f"Next:\n  evoctl status {quoted} --follow\n  evoctl stop {quoted}")

    def _shared_ray(self, runs: "Sequence[RunView]") -> AbstractContextManager[None]:
        if self.workers == 0:
            return nullcontext()
        import actors
        from actors.placement import private_cpus

        configs = [run.config for run in runs]
        cpus = self.workers and self.jobs * max(private_cpus(config, self.workers) or 0 for config in configs)
        gpus = 0 if all(config.resources.device == "cpu" for config in configs) else None
        return actors.cluster(self.address, cpus=cpus, gpus=gpus)

    def _room(self, runs: "Sequence[RunView]") -> int:
        """The jobs that the cluster has room for, as a run that waits long for its workers fails."""
        if self.workers == 0 or self.jobs == 1:
            return self.jobs
        from actors.placement import Demand, live_nodes
        from actors.private_ray import has_own_ray

        nodes = live_nodes()
        demands = [Demand.of(run.config, self.workers, nodes, may_grow=not has_own_ray()) for run in runs]
        return min([self.jobs, *(max(d.room(nodes) // (d.workers or 1), 1) for d in demands if not d.grows)])


def with_launch(*, without: str) -> Callable[[Command], Command]:
    """Gives a command the fields of Launch but one as options. It gets them as its parameter `launch`."""
    options = {name: p for name, p in inspect.signature(Launch).parameters.items() if name != without}

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_options(**given: Any) -> None:
            command(launch=Launch(**{name: given.pop(name) for name in options}), **given)

        own = [p for name, p in inspect.signature(command).parameters.items() if name != "launch"]
        declare_parameters(with_options, [*own, *options.values()])
        return with_options

    return decorate


for_one_run = with_launch(without="jobs")
for_several_runs = with_launch(without="detach")


def _report(path: Location) -> Location | None:
    try:
        return write_report(path)
    except (InputError, OSError) as error:  # The run is whole without it.
        say(f"The report was not written: {error}")
        return None
