"""What every driver does around the loop: hold the lease, mirror to Redis, record how the run ended."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import ecology
from ecology import InputError
from evo.engine.births import Birth, Outcome
from evo.config import Config
from evo.engine.devices import choose_device
from evo.errors import RunFailed, StopRequested
from evo.engine.state import LoopState
from evo.engine.worker import Worker
from evo.engine.loop import Loop, recover
from evo.organisms import loading
from evo.settings import validated
from evo.storage.run import StoredRun
from evo.storage.record import library_versions
from evo.storage.lease import Lease, State
from evo.storage.redis.private_server import private_server
from evo.runs.verification import check_resumable, lost_rows


def evolve(run: str | Path, *, generations: int | None = None, redis: str | None = None) -> State:
    """Start or continue a run in this process, without Ray. `generations` is a new total.

    Returns "finished", or "stopped" after `evoctl stop`. Raises RunFailed or InputError.
    """
    return drive(Path(run), in_process, generations=generations, redis=redis)


def drive(
    path: Path,
    engine: Callable[[Lease], None],
    *,
    generations: int | None,
    redis: str | None,
    private_redis: bool = True,
) -> State:
    """Have `engine` run the loop to its end, under the run's lease."""
    run = StoredRun(path)
    if redis:  # Redis's client is imported only where it is used.
        from evo.storage.redis.connection import connect

        connect(redis).close()
    loading.stored(run.config.organism, run.code)
    if generations is not None:
        _extended(run, generations)  # A refusal should leave the run's state as it is.
    if lost := lost_rows(run):  # Going on would prune their weights.
        raise RunFailed(lost)
    lease = Lease(run)
    state: State = "failed"
    cause = None
    with ExitStack() as services:
        try:
            run.record = run.read_record()  # The last writer may have changed it while we waited.
            if generations is not None:
                lease.writer.amend(config=_extended(run, generations))
            complete = recover(lease.writer).complete
            if not redis and private_redis and not complete:
                redis = services.enter_context(private_server(lambda text: lease.writer.notice(text)))
            if redis:
                from evo.storage.redis.mirror import mirroring

                services.enter_context(mirroring(lease, redis))
            if not complete:
                check_resumable(run)
                _note_changed_libraries(lease)
                engine(lease)
            state = "finished"
        except StopRequested:
            state = "stopped"
        except KeyboardInterrupt:
            state = "stopped"
            raise
        except Exception as error:
            cause = str(error)
            raise
        finally:
            lease.release(state, cause)
    return state


def _extended(run: StoredRun, generations: int) -> Config:
    config = validated(Config, run.config.model_dump() | {"generations": generations})
    if generations < (reached := LoopState.read(run).generation):
        raise InputError(f"{run.name} has reached generation {reached}, so its total cannot be {generations}")
    return config


def extend(path: Path, generations: int) -> None:
    """Raise a run's total, without evolving it."""
    lease = Lease(StoredRun(path))
    try:
        lease.writer.amend(config=_extended(lease.run, generations))
    finally:
        lease.release("stopped")


def note_device(lease: Lease, kind: str) -> None:
    """With `resources.device = "auto"`, a resume may find other hardware than the run had."""
    if (before := lease.run.record.device) != kind:
        lease.writer.amend(device=kind)
        if before:
            lease.writer.notice(
                f"This run trained on {before} and goes on on {kind}, so it will differ from an unbroken run."
            )


def _note_changed_libraries(lease: Lease) -> None:
    now = library_versions()
    for name, then in lease.run.record.versions.items():
        if now.get(name, then) != then:
            lease.writer.notice(
                f"This run began with {name} {then} and goes on with {now[name]}: "
                "its last digits may differ from an unbroken run's."
            )


class _InProcessWorkers:
    def __init__(self, lease: Lease) -> None:
        run = lease.run
        device = choose_device(run.config.resources)
        note_device(lease, device.type)
        self._worker = Worker(lease.writer, device, lease.raise_if_stop_requested)
        self._ecology = run.ecology() if run.config.ecology.measure else None

    def develop(self, births: Sequence[Birth]) -> list[Outcome]:
        return self._worker.develop(births)

    def excesses(self, partitions: Sequence[str]) -> list[float]:
        assert self._ecology is not None
        return [ecology.excess(self._ecology, partition).excess for partition in partitions]


def in_process(lease: Lease) -> None:
    """The engine that needs no Ray."""
    Loop(lease.writer, _InProcessWorkers(lease)).run()
