"""What every driver does around the loop: hold the lease, mirror to Redis, record how the run ended."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import torch

from evo.engine.loop import Loop, recover
from evo.engine.state import LoopState
from evo.errors import RunFailed, StopRequested
from evo.locations import Located, Location, located
from evo.organisms import loading
from evo.organisms.built_in import has_answers
from evo.organisms.interface import Organism
from evo.runs.advice import config_warnings
from evo.runs.amend import set_total, with_total
from evo.runs.observers import Observers, OnGeneration, Watch, forgiving_output
from evo.runs.status import RunView
from evo.runs.stop import Stopper
from evo.runs.tracking.process import check_installed, tracking
from evo.runs.verify import check_resumable, lost_rows
from evo.storage import code, individuals, task_secrets
from evo.storage.backends.keeper import State
from evo.storage.backends.lease import Lease
from evo.storage.redis.private_server import private_server
from evo.storage.run import StoredRun
from evo.storage.scratch import sweep
from evo.worker.device import choose_device
from evo.worker.local import LocalWorkers
from evo.worker.worker import Worker


@dataclass(frozen=True)
class Start:
    """What an engine gets from its driver."""

    lease: Lease
    deadline: float
    """When `stopping.hours` ends, on this process's monotonic clock."""
    catch_up: Callable[[], None]
    """Call this between births, or while waiting for them."""
    writes_all: bool = False
    """Whether training is to wait for the store, as a callback may load the individuals that it is given."""


Engine = Callable[[Start], bool]
"""Runs the loop, and returns whether the run is complete."""


def evolve(
    run: Located,
    *,
    generations: int | None = None,
    redis: str | None = None,
    progress: bool = False,
    on_generation: OnGeneration | None = None,
    track: str | None = None,
    report: bool = False,
) -> State:
    """Start or continue a run in this process, without Ray. `generations` is a new total.

    `progress` shows each generation on stderr, and `on_generation` gets its rows as an Arrow table once it is
    committed. `track` names a tracker. With `report`, a finished run gets RUN/report/report.html.
    Returns "finished", or "stopped" after `evoctl stop` or `stopping.hours`. Raises RunFailed or InputError.
    """
    observers = Observers(progress, on_generation, track, report)
    return drive(located(run), in_process, generations=generations, redis=redis, observers=observers)


def drive(
    path: Location,
    engine: Engine,
    *,
    generations: int | None,
    redis: str | None,
    private_redis: bool = True,
    observers: Observers = Observers(),  # noqa: B008
) -> State:
    """Have `engine` run the loop to its end, under the run's lease."""
    began, run = time.monotonic(), StoredRun(path)
    if redis:  # Redis's client is imported only where it is used.
        from evo.storage.redis.connection import check_usable

        check_usable(redis)
    if observers.track:
        check_installed(observers.track)
    kind = loading.stored(run.config.organism, run.code)
    gather_secrets(run, kind)
    sweep(run.path.parent if isinstance(run.path, Path) else None)
    if lost := lost_rows(run):  # Going on would prune their weights.
        raise RunFailed(lost)
    if generations is not None:
        with_total(run, generations)  # A refusal should leave the run's state as it is.
    state: State = "failed"
    cause = None
    with forgiving_output(), observers.watching(path, generations) as watch, ExitStack() as services:
        lease = Lease(run)
        try:
            run.record = run.read_record()  # The last writer may have changed it while we waited.
            if generations is not None:
                set_total(lease.writer, generations)
            reached = recover(lease.writer)
            is_done = reached.complete and not _lacks_answers(run, kind, reached)
            if not redis and private_redis and not reached.complete:
                redis = services.enter_context(private_server(lambda text: lease.writer.notice(text)))
            if redis:
                from evo.storage.redis.mirror import mirroring

                services.enter_context(mirroring(lease, redis))
            if observers.track:
                services.enter_context(tracking(lease, observers.track))
            if reached.early_end:
                lease.writer.warn(_why_nothing_trains(reached))
            deadline = began + 3600 * (run.config.stopping.hours or math.inf)
            start = Start(lease, deadline, watch.catch_up, writes_all=observers.on_generation is not None)
            state = "finished" if is_done or _go_on(start, engine, watch) else "stopped"
        except StopRequested:
            state = "stopped"
        except KeyboardInterrupt:
            state = "stopped"
            raise
        except Exception as error:
            cause = task_secrets.scrubbed(str(error))
            raise
        finally:
            lease.release(state, cause)
            sweep()  # What its actors have left, as they are killed.
    if state == "finished":
        observers.finished(path)
    return state


def gather_secrets(run: StoredRun, kind: type[Organism]) -> None:
    """Take those that are lacking from the environment, which actors do not share. Raises InputError."""
    task = task_secrets.revealed(kind.Settings, run.config.task, task_secrets.of_run(run.record.id))
    task_secrets.remember(run.record.id, task_secrets.hidden(kind.Settings, task)[1])


def _lacks_answers(run: StoredRun, kind: type[Organism], reached: LoopState) -> bool:
    """The winner's are made after the last commit, so a kill can come between."""
    if not (reached.best and has_answers(kind, run.config)):
        return False
    return bool((RunView(run.path).answers() or {}).get("id") != reached.best["id"])


def _go_on(start: Start, engine: Engine, watch: Watch) -> bool:
    lease, config = start.lease, start.lease.run.config
    check_resumable(lease.run)
    _note_changed_libraries(lease)
    if edited := code.edited_since(lease.run):
        lease.writer.notice(
            f"The run goes on with its own copy of {', '.join(edited)}: "
            "`resume --update-code` takes your edits."
        )
    for message in config_warnings(config):
        lease.writer.warn(message)
    start.catch_up()
    if not (complete := engine(start)):
        watch.show_progress()
        lease.writer.notice(
            f"Stopping, as another generation would pass stopping.hours = {config.stopping.hours:g}."
        )
    return complete


def _why_nothing_trains(state: LoopState) -> str:
    stopping, key = state.config.stopping, state.early_end
    reason = f"its best risk has not improved for {stopping.patience} generations, which is a plateau"
    if state.at_target:
        reason = f"it has reached its target of {stopping.target:g}"
    return (
        f"nothing trains, though the run is at generation {state.generation} of {state.config.generations}: "
        f"{reason}. `resume --set {key}=null` goes on"
    )


def note_device(lease: Lease, kind: str) -> None:
    """With `resources.device = "auto"`, a resume may find other hardware than the run had."""
    if (before := lease.run.record.device) != kind:
        last = individuals.last_generation(lease.run)
        moves = (*lease.run.record.moved_after, *(() if last is None else (last,)))
        # A stack that suited the other device would be far too small or too large.
        lease.writer.amend(device=kind, **{"stack_size": None, "moved_after": moves} if before else {})
        if before:
            lease.writer.notice(
                f"This run trained on {before} and goes on on {kind}, so it will differ from an unbroken run."
            )


def _note_changed_libraries(lease: Lease) -> None:
    for name, (then, now) in lease.run.record.changed_libraries().items():
        lease.writer.notice(
            f"This run began with {name} {then} and goes on with {now}: "
            "its last digits may differ from an unbroken run's."
        )


def in_process(start: Start) -> bool:
    """The engine that needs no Ray."""
    lease = start.lease
    device = choose_device(loading.with_device(lease.run).resources)
    note_device(lease, device.type)
    worker = Worker(lease.writer, device, lease.raise_if_stop_requested, cores=torch.get_num_threads())
    with closing(worker.checkpoints), Stopper(lease) as stopper:
        loop = Loop(lease.writer, LocalWorkers(lease.run, worker, stopper.birth), writes_all=start.writes_all)
        return loop.run(start.deadline, start.catch_up)
