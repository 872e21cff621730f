"""The worker seam on Ray."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import pyarrow as pa
import ray

from actors.ecology_actor import EcologyActor
from actors.placement import beside_caller
from actors.pool import WorkerPool
from actors.watch import PULSE_SECONDS, Lost, Monitor, Reference
from ecology import InputError
from evo.engine.births import Batch, Developed, Event, Failed, Gone, Stored
from evo.errors import RunFailed
from evo.storage.writer import Writer


class RayWorkers:
    """Each worker is a Monitor."""

    def __init__(self, writer: Writer, pool: WorkerPool, heartbeat: Callable[[], None]) -> None:
        self._writer, self._pool, self._heartbeat = writer, pool, heartbeat
        self._resources = writer.run.config.resources
        self._tickets: dict[Monitor, list[int]] = {}
        """The tickets of the births that each worker is doing."""
        self._writes: dict[Monitor, deque[Future[list[Stored]]]] = defaultdict(deque)
        """One for each of a worker's calls `behind`, which ask whether a batch is stored."""
        self._to_write: dict[Monitor, list[int]] = defaultdict(list)
        """These also go with a worker's next batch, which may overtake its calls `behind`."""
        self._ecology = self._start_ecology() if writer.run.config.ecology.measure else None
        self._looked, self._awake = time.monotonic(), 0.0
        pool.poll()
        # pyarrow imports pandas, if that is there, for its first array: better while the workers start than
        # while they wait for the first selection.
        pa.array([0.0]).to_numpy()
        pool.assemble()

    def now(self) -> float:
        before, self._looked = self._looked, time.monotonic()
        self._awake += min(self._looked - before, 4 * PULSE_SECONDS)
        return self._awake

    def ready(self) -> Sequence[Monitor]:
        return list(self._pool.ready)

    def wanted(self) -> int:
        return self._pool.wanted

    def start(self, worker: Any, batch: Batch, lenders: Mapping[int, Any]) -> None:
        actors = {ticket: lender.actor for ticket, lender in lenders.items()}
        worker.ask("develop", batch, actors, self._to_write.pop(worker, []))
        self._tickets[worker] = [birth.ticket for birth in batch.births]

    def write(self, worker: Any, tickets: Sequence[int]) -> Future[list[Stored]]:
        self._to_write[worker] += tickets
        return self._ask_stored(worker, tickets, write=True)

    def poll(self) -> Sequence[Event]:
        self._heartbeat()
        lost, events = self._pool.poll(), list[Event]()
        for call, worker in self._answered(0 if lost else PULSE_SECONDS).items():
            if worker in lost:
                continue
            try:
                if call is worker.call:
                    events.append(self._developed(worker))
                else:
                    self._take_stored(worker)
            except Lost as reason:
                lost[worker] = str(reason)
                self._pool.kill(worker, str(reason))
        for worker, reason_text in lost.items():
            self._forget(worker)
            events.append(Gone(worker, reason_text))
        return events

    def replace(self, worker: Any, reason: str) -> None:
        self._pool.kill(worker, reason)
        self._forget(worker)

    def excesses(self, partitions: Sequence[str]) -> list[float]:
        for _ in range(self._resources.retries + 1):
            assert self._ecology is not None
            try:
                self._ecology.ask("excesses", partitions)
                found: list[float] = self._ecology.wait(self._heartbeat)
                return found
            except Lost as reason:
                self._writer.notice(f"Replacing the ecology actor: {reason}.")
                self._ecology.kill()
                self._ecology, last = self._start_ecology(), str(reason)
        raise RunFailed(f"the ecology actor was lost {self._resources.retries + 1} times in a row: {last}")

    def _start_ecology(self) -> Monitor:
        options = EcologyActor.options(scheduling_strategy=beside_caller())  # type: ignore[attr-defined]
        return Monitor(options.remote(self._writer.run.ecology()), self._resources)

    def _answered(self, seconds: float) -> dict[Reference, Monitor]:
        """The calls that have ended, once one has."""
        calls = {worker.behind[0]: worker for worker in self._pool.ready if worker.behind}
        calls |= {worker.call: worker for worker in self._pool.ready if worker.call is not None}
        if not calls:
            time.sleep(min(seconds, 0.02))
            return {}
        done, rest = ray.wait(list(calls), timeout=seconds)
        if done and rest:
            done += ray.wait(rest, num_returns=len(rest), timeout=0)[0]
        ended = set(done)
        return {call: worker for call, worker in calls.items() if call in ended}

    def _developed(self, worker: Monitor) -> Event:
        try:
            outcomes = worker.answer()
        except (RunFailed, InputError) as error:
            return Failed(worker, error)
        return Developed(worker, outcomes, self._ask_stored(worker, self._tickets[worker], write=False))

    def _ask_stored(self, worker: Monitor, tickets: Sequence[int], *, write: bool) -> Future[list[Stored]]:
        worker.ask_behind("stored", tickets, write)
        self._writes[worker].append(Future())
        return self._writes[worker][-1]

    def _take_stored(self, worker: Monitor) -> None:
        """Take the answer to the worker's first call `behind`. Raises Lost."""
        write = self._writes[worker].popleft()
        try:
            write.set_result(worker.answer_behind())
        except RunFailed as error:
            write.set_exception(error)

    def _forget(self, worker: Monitor) -> None:
        """What is not known to be stored by now never will be."""
        self._writes.pop(worker, None)
        self._tickets.pop(worker, None)
        self._to_write.pop(worker, None)
