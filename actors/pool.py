"""Keeping lineage actors at work as nodes and processes come and go."""

import math
import time
from collections.abc import Callable

from actors.lineage_actor import LineageActor, WorkerSpec
from actors.nodes import NodeChecks
from actors.placement import Demand, live_nodes
from actors.watch import PULSE_SECONDS, Lost, Membership, Monitor, is_ready
from ecology import InputError
from evo.errors import RunFailed
from evo.storage.writer import Writer


class WorkerPool:
    def __init__(
        self, writer: Writer, demand: Demand, node_checks: NodeChecks, heartbeat: Callable[[], None]
    ) -> None:
        self._heartbeat = heartbeat
        self._writer, self._demand, self._node_checks = writer, demand, node_checks
        self._resources = writer.run.config.resources
        self.ready: dict[Monitor, WorkerSpec] = {}
        """The actors that can take births."""
        self._starting: list[Monitor] = []
        self._unfit: dict[Monitor, str] = {}
        """Those that could not open the run, and why. Each is kept, so that no other gets its device."""
        self._assembled = False
        self.wanted = self._room = 0
        self._failed_starts = 0
        self._polled = 0.0
        self._seconds_without_workers = 0.0

    def assemble(self) -> None:
        """Wait for the least number, and a moment for others that are starting."""
        least, deadline, waited = self._demand.least or 1, math.inf, False
        give_up = time.monotonic() + self._resources.wait_seconds
        while True:
            self._heartbeat()
            self.poll()
            if not waited and self._demand.room(live_nodes()) < least:
                self._writer.notice(f"Waiting for the cluster to have room for {least} of {self._demand}.")
            waited = True
            if len(self.ready) >= least:
                deadline = min(deadline, time.monotonic() + self._resources.silent_seconds)
                if time.monotonic() >= deadline or len(self.ready) >= min(self.wanted, self._room):
                    break
            elif self.ready and time.monotonic() > give_up:
                self._writer.warn(
                    f"only {len(self.ready)} of at least {least} workers have come: going on with those"
                )
                break
            time.sleep(0.02)
        self._assembled = True

    def poll(self) -> dict[Monitor, str]:
        """Request missing actors and check the others. Returns those that were lost, with the reasons."""
        now = time.monotonic()
        if now - self._polled < (PULSE_SECONDS if self.ready else PULSE_SECONDS / 5):
            return {}
        passed, self._polled = min(now - self._polled, 4 * PULSE_SECONDS), now
        lost = {}
        for worker in list(self.ready):
            try:
                worker.check()
            except Lost as reason:
                lost[worker] = str(reason)
                self.kill(worker, str(reason))
        self._request_workers()
        for worker in list(self._starting):
            self._start(worker)
        self._seconds_without_workers = 0 if self.ready else self._seconds_without_workers + passed
        if self._seconds_without_workers > self._resources.wait_seconds:
            faults = "".join(f"; {f}" for f in {*self._node_checks.faulty.values(), *self._unfit.values()})
            raise RunFailed(
                f"the cluster has had no worker with {self._demand} free "
                f"for {self._seconds_without_workers:.0f} s (see resources.wait_seconds){faults}"
            )
        return lost

    def kill(self, worker: Monitor, reason: str) -> None:
        self._writer.notice(f"Replacing the lineage actor in {self.ready.pop(worker)}: {reason}.")
        worker.kill()

    def _request_workers(self) -> None:
        """Requests that cannot be met stay pending, which is how an autoscaler learns of them."""
        nodes, faulty = live_nodes(), self._node_checks.faulty
        for fault in self._node_checks.advance(self._writer, nodes):
            self._writer.notice(f"Not using a new node: {fault}.")
            for worker in self._starting:  # They may have been placed on it, or may still be.
                worker.kill()
            self._starting.clear()
        self._room = self._demand.room([node for node in nodes if node["NodeID"] not in faulty])
        self.wanted = self._demand.workers or min(
            max(self.wanted, self._room, 1), self._writer.run.config.population.size
        )
        selector = {"ray.io/node-id": f"!in({','.join(faulty)})"} if faulty else None
        for _ in range(self.wanted - len(self.ready) - len(self._starting)):
            actor = LineageActor.options(**self._demand.options, label_selector=selector).remote()  # type: ignore[attr-defined]
            self._starting.append(worker := Monitor(actor, self._resources, self._heartbeat))
            worker.ask("open", Membership.of(self._writer))

    def _start(self, worker: Monitor) -> None:
        # What goes wrong on a node that is still being checked may be that node's fault.
        if not self._node_checks.settled:
            return
        try:
            if not is_ready(worker.call):
                worker.check()
                return
            self.ready[worker] = worker.answer()
            self._failed_starts = 0
            self._writer.notice(f"Lineage actor: {self.ready[worker]}.")
        except (InputError, RunFailed) as error:
            # At the start this is a mistake in the set-up. Later it is one bad machine among good ones.
            if not self._assembled:
                raise
            self._unfit[worker] = str(error)
            self._writer.notice(f"Not using a new lineage actor: {error}.")
        except Lost as reason:
            worker.kill()
            if worker.placed:
                self._failed_starts += 1
            if not self.ready and self._failed_starts > self._resources.retries * self.wanted:
                raise RunFailed(f"no lineage actor can be started; of the last one: {reason}") from None
        self._starting.remove(worker)
