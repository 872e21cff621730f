"""The loop's workers on Ray. A birth is handed out until it is done: a failure never selects."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import ray

from actors.ecology_actor import EcologyActor
from actors.placement import assign_births, beside_caller
from actors.pool import WorkerPool
from actors.watch import PULSE_SECONDS, Lost, Monitor
from evo.engine.births import Birth, Outcome
from evo.errors import RunFailed
from evo.storage.writer import Writer

# A share that takes this many times as long a birth as the slowest finished one, of this generation or the
# last, is also given to idle workers.
_STRAGGLING = 3


@dataclass
class _Share:
    births: list[Birth]
    started: float
    doubled: bool = False

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    @property
    def pace(self) -> float:
        """Seconds so far for each birth that trains, which an elite does not."""
        training = sum(birth.role != "elite" for birth in self.births)
        return self.seconds / training if training else 0


class RayWorkers:
    def __init__(self, writer: Writer, pool: WorkerPool, heartbeat: Callable[[], None]) -> None:
        self._writer, self._pool, self._heartbeat = writer, pool, heartbeat
        self._resources = writer.run.config.resources
        self._holders: dict[int, Monitor] = {}
        """Who made each slot of the last generation, and so may still have it in memory."""
        self._last_pace = 0.0
        self._ecology = self._start_ecology() if writer.run.config.ecology.measure else None
        pool.assemble()

    def develop(self, births: Sequence[Birth]) -> list[Outcome]:
        outcomes: dict[int, Outcome] = {}
        holders: dict[int, Monitor] = {}
        busy: dict[Monitor, _Share] = {}
        losses: Counter[int] = Counter()
        waiting, pace = list(births), 0.0
        while len(outcomes) < len(births):
            self._heartbeat()
            lost = self._pool.poll()
            idle = [worker for worker in self._pool.ready if worker not in busy]
            if idle and not waiting and (usual := max(pace, self._last_pace)):
                waiting = self._straggling(busy, usual)
            if idle and waiting:
                for worker, share in assign_births(waiting, idle, self._holders).items():
                    worker.ask("develop", share)
                    busy[worker] = _Share(share, time.monotonic())
                waiting = []
            for worker in self._answered([worker for worker in busy if worker not in lost]):
                try:
                    for birth, outcome in zip(busy[worker].births, worker.answer(), strict=True):
                        outcomes[birth.slot], holders[birth.slot] = outcome, worker
                    pace = max(pace, busy.pop(worker).pace)
                except Lost as reason:
                    lost[worker] = str(reason)
                    self._pool.kill(worker, str(reason))
            for worker in lost.keys() & busy.keys():
                undone = [birth for birth in busy.pop(worker).births if birth.slot not in outcomes]
                self._count_loss(undone, losses, lost[worker])
                waiting += [birth for birth in undone if birth not in waiting]
        for worker in busy:
            self._pool.kill(worker, "another worker was faster at the same births")
        # Founders and the base model train for their own number of steps, which is no measure for others.
        self._holders, self._last_pace = holders, pace if births[0].generation > 0 else 0
        return [outcomes[birth.slot] for birth in births]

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

    def _answered(self, workers: list[Monitor]) -> list[Monitor]:
        if not workers:
            time.sleep(0.02)
            return []
        calls = {worker.call: worker for worker in workers}
        done, _ = ray.wait(list(calls), num_returns=len(calls), timeout=PULSE_SECONDS)
        return [calls[call] for call in done]

    def _straggling(self, busy: dict[Monitor, _Share], usual_pace: float) -> list[Birth]:
        late = [
            share
            for share in busy.values()
            if not share.doubled
            and share.seconds > self._resources.silent_seconds
            and share.pace > _STRAGGLING * usual_pace
        ]
        for share in late:
            share.doubled = True
        return list({birth.slot: birth for share in late for birth in share.births}.values())

    def _count_loss(self, births: list[Birth], losses: Counter[int], reason: str) -> None:
        losses.update(birth.slot for birth in births)
        if exhausted := [birth for birth in births if losses[birth.slot] > self._resources.retries]:
            others = f" and {len(exhausted) - 1} more" if len(exhausted) > 1 else ""
            raise RunFailed(
                f"the worker of {exhausted[0]}{others} was lost {losses[exhausted[0].slot]} times "
                f"(see resources.retries); the last time, {reason}"
            )
