"""Keeping lineage actors at work as nodes and processes come and go."""

import math
import time
from collections.abc import Callable

from actors.lineage_actor import LineageActor, Seat
from actors.nodes import Vetting
from actors.placement import Demand, live_nodes
from actors.watch import PULSE_SECONDS, Lost, Watched, ready
from ecology import InputError
from evo.errors import RunFailed
from evo.storage.writer import Writer


class Crew:
    def __init__(self, writer: Writer, demand: Demand, vetting: Vetting) -> None:
        self._writer, self._demand, self._vetting = writer, demand, vetting
        self._resources = writer.run.config.resources
        self.seats: dict[Watched, Seat] = {}
        """The actors that can take births."""
        self._starting: list[Watched] = []
        self._unfit: dict[Watched, str] = {}
        """Those that could not open the run, and why. Each is kept, so that no other gets its device."""
        self._assembled = False
        self._wanted = 0
        self._failed_starts = 0
        self._tended = 0.0
        self._unstaffed = 0.0

    def assemble(self, heartbeat: Callable[[], None]) -> None:
        """Give actors that start together a moment, so that the first does not get every birth."""
        deadline = math.inf
        while (self._starting or not self.seats) and time.monotonic() < deadline:
            heartbeat()
            self.tend()
            time.sleep(0.02)
            if self.seats:
                deadline = min(deadline, time.monotonic() + self._resources.silent_seconds)
        self._assembled = True

    def tend(self) -> dict[Watched, str]:
        """Hire, and look after everybody. Returns the actors that were lost, with the reason for each."""
        now = time.monotonic()
        if now - self._tended < (PULSE_SECONDS if self.seats else PULSE_SECONDS / 5):
            return {}
        passed, self._tended = min(now - self._tended, 4 * PULSE_SECONDS), now
        lost = {}
        for worker in list(self.seats):
            try:
                worker.check()
            except Lost as reason:
                lost[worker] = str(reason)
                self.dismiss(worker, str(reason))
        self._hire()
        for worker in list(self._starting):
            self._welcome(worker)
        self._unstaffed = 0 if self.seats else self._unstaffed + passed
        if self._unstaffed > self._resources.wait_seconds:
            faults = "".join(f"; {f}" for f in {*self._vetting.faulty.values(), *self._unfit.values()})
            raise RunFailed(
                f"the cluster has had no worker with {self._demand} free for {self._unstaffed:.0f} s "
                f"(see resources.wait_seconds){faults}"
            )
        return lost

    def dismiss(self, worker: Watched, reason: str) -> None:
        self._writer.notice(f"Replacing the lineage actor in {self.seats.pop(worker)}: {reason}.")
        worker.dismiss()

    def _hire(self) -> None:
        """Requests that cannot be met stay pending, which is how an autoscaler learns of them."""
        nodes, faulty = live_nodes(), self._vetting.faulty
        for fault in self._vetting.advance(self._writer, nodes):
            self._writer.notice(f"Not using a new node: {fault}.")
            for worker in self._starting:  # They may have been placed on it, or may still be.
                worker.dismiss()
            self._starting.clear()
        room = self._demand.room([node for node in nodes if node["NodeID"] not in faulty])
        self._wanted = self._demand.workers or min(
            max(self._wanted, room, 1), self._writer.run.config.population.size
        )
        selector = {"ray.io/node-id": f"!in({','.join(faulty)})"} if faulty else None
        for _ in range(self._wanted - len(self.seats) - len(self._starting)):
            actor = LineageActor.options(**self._demand.options, label_selector=selector).remote()  # type: ignore[attr-defined]
            self._starting.append(worker := Watched(actor, self._resources))
            worker.ask("open", self._writer.run.path, self._writer.epoch)

    def _welcome(self, worker: Watched) -> None:
        # What goes wrong on a node that is still being checked may be that node's fault.
        if not self._vetting.settled:
            return
        try:
            if not ready(worker.call):
                worker.check()
                return
            self.seats[worker] = worker.answer()
            self._failed_starts = 0
            self._writer.notice(f"Lineage actor: {self.seats[worker]}.")
        except (InputError, RunFailed) as error:
            # At the start this is a mistake in the set-up. Later it is one bad machine among good ones.
            if not self._assembled:
                raise
            self._unfit[worker] = str(error)
            self._writer.notice(f"Not using a new lineage actor: {error}.")
        except Lost as reason:
            worker.dismiss()
            self._failed_starts += worker.placed
            if not self.seats and self._failed_starts > self._resources.retries * self._wanted:
                raise RunFailed(f"no lineage actor can be started; of the last one: {reason}") from None
        self._starting.remove(worker)
