"""The lineage actor: it trains and evaluates the individuals that it is handed, on its own device."""

import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray

from actors.watch import Membership, Monitored, Reference, blaming_the_mount, remote
from evo.engine.births import Batch, Outcome, Stored


@dataclass(frozen=True)
class WorkerSpec:
    """Where a lineage actor runs, and on what device."""

    node: str
    host: str
    pid: int
    gpus: tuple[str, ...]
    device: str

    def __str__(self) -> str:
        granted = f"GPU {', '.join(self.gpus)}" if self.gpus else "no GPU"
        return (
            f"process {self.pid} on {self.host} (node {self.node[:8]}, {granted}, computing on {self.device})"
        )


# It answers for its checkpoints while it trains.
@remote(max_concurrency=2, concurrency_groups={"births": 1, "lending": 1, "storing": 1})
class LineageActor(Monitored):
    _lent: tuple[int, Reference] | None = None

    @ray.method(concurrency_group="births")  # CUDA graphs belong to the thread that loads them.
    def open(self, membership: Membership) -> WorkerSpec:
        if gpus := tuple(map(str, ray.get_gpu_ids())):  # Ray does this too, unless it has been told not to.
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        # Before torch loads. Huge pages halve the cost of a large model's fresh memory.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        with blaming_the_mount():
            writer = self._join_epoch(membership)
        # The selection actor imports this module too, and should not have to load torch.
        from evo.worker.device import choose_device
        from evo.worker.worker import Worker

        with blaming_the_mount():
            device = choose_device(writer.run.config.resources, gpu_granted=bool(gpus))
            self._worker = Worker(writer, device, self.beat)
        self.beat()
        return WorkerSpec(
            ray.get_runtime_context().get_node_id(), socket.gethostname(), os.getpid(), gpus, device.type
        )

    @ray.method(concurrency_group="births")
    def develop(self, batch: Batch, lenders: Mapping[int, Any], to_write: Sequence[int]) -> list[Outcome]:
        """`lenders` are the actors that may hold the parents, by ticket."""
        from actors.loans import borrower

        self._lent = None
        self._worker.checkpoints.write(to_write)
        with blaming_the_mount():
            return self._worker.develop(batch, borrower(lenders))

    @ray.method(concurrency_group="storing")
    def stored(self, tickets: Sequence[int], write: bool) -> list[Stored]:
        """Answer once these are hashed, and written if that is wanted. With `write` it is."""
        if write:
            self._worker.checkpoints.write(tickets)
        stored = self._worker.checkpoints.stored(tickets).result()
        self.beat()
        return stored

    @ray.method(concurrency_group="lending")
    def lend(self, ticket: int) -> object:
        """Serve `loans.borrower`. Siblings get one object, which Ray passes on between their nodes."""
        from actors.loans import offer

        if (lent := self._lent) is None or lent[0] != ticket:
            lent = self._lent = ticket, offer(self._worker.checkpoints.lend(ticket))
        return lent[1]

    @ray.method(concurrency_group="lending")
    def lend_small(self, tickets: Sequence[int]) -> object:
        from actors.loans import offer_small

        return offer_small({ticket: self._worker.checkpoints.lend(ticket) for ticket in tickets})
