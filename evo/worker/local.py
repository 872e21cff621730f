"""The one worker of a run that needs no Ray. It trains in the caller's thread."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, nullcontext

import ecology
from evo.engine.births import Batch, Developed, Event, Stored
from evo.errors import DeviceSpoilt, RunFailed
from evo.storage.run import StoredRun
from evo.worker.worker import Worker


class LocalWorkers:
    def __init__(
        self, run: StoredRun, worker: Worker, around: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> None:
        """`around` is entered for each batch."""
        self._worker, self._around = worker, around
        self._ecology = run.ecology() if run.config.ecology.measure else None
        self._batch: Batch | None = None
        self._writes: list[Future[list[Stored]]] = []

    def now(self) -> float:
        return time.monotonic()

    def ready(self) -> Sequence[Hashable]:
        return [self._worker]

    def wanted(self) -> int:
        return 1

    def start(self, worker: Hashable, batch: Batch, lenders: Mapping[int, Hashable]) -> None:
        self._batch = batch

    def write(self, worker: Hashable, tickets: Sequence[int]) -> Future[list[Stored]]:
        self._worker.checkpoints.write(tickets)
        self._writes.append(self._worker.checkpoints.stored(tickets))
        return self._writes[-1]

    def poll(self) -> Sequence[Event]:
        """The births' errors, and a request to stop, are raised as they are."""
        batch, self._batch = self._batch, None
        self._writes = [writes for writes in self._writes if not writes.done()]
        if not batch:
            wait(self._writes, return_when="FIRST_COMPLETED")
            return []
        try:
            with self._around():
                outcomes = self._worker.develop(batch)
        except DeviceSpoilt as error:
            raise RunFailed(
                f"{error}. This process cannot use its GPU again. On Ray, as with --workers 1, the worker is "
                'replaced, and development.on_error = "record" lets the run go on'
            ) from error
        self._writes.append(self._worker.checkpoints.stored([birth.ticket for birth in batch.births]))
        return [Developed(self._worker, outcomes, self._writes[-1])]

    def replace(self, worker: Hashable, reason: str) -> None:
        raise AssertionError("a lone worker has no rival")

    def excesses(self, partitions: Sequence[str]) -> list[float]:
        assert self._ecology is not None
        return [ecology.excess(self._ecology, partition).excess for partition in partitions]
