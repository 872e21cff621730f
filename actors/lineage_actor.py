"""The lineage actor: it trains and evaluates the individuals that it is handed, on its own device."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import ray

from actors.watch import Monitored, remote
from evo.engine.births import Birth, Outcome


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


@remote(max_concurrency=2)
class LineageActor(Monitored):
    def open(self, path: Path, epoch: int) -> WorkerSpec:
        writer = self._join_epoch(path, epoch)
        # The selection actor imports this module too, and should not have to load torch.
        from evo.engine.devices import choose_device
        from evo.engine.worker import Worker

        gpus = tuple(map(str, ray.get_gpu_ids()))
        device = choose_device(writer.run.config.resources, gpu_granted=bool(gpus))
        self._worker = Worker(writer, device, self.beat)
        self.beat()
        return WorkerSpec(
            ray.get_runtime_context().get_node_id(), socket.gethostname(), os.getpid(), gpus, device.type
        )

    def develop(self, births: Sequence[Birth]) -> list[Outcome]:
        return self._worker.develop(births)
