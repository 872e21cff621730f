"""The selection actor: the generation loop runs in it, and it owns all the other actors."""

import os
import socket
import time

from actors.nodes import NodeChecks
from actors.placement import Demand
from actors.pool import WorkerPool
from actors.watch import Membership, Monitored, blaming_the_mount, remote
from actors.workers import RayWorkers
from evo.engine.loop import Loop


@remote(num_cpus=0, max_concurrency=2)
class SelectionActor(Monitored):
    def evolve(
        self,
        membership: Membership,
        demand: Demand,
        node_checks: NodeChecks,
        deadline: float,
        writes_all: bool,
    ) -> bool:
        """All its state is the run folder, so a replacement goes on where it left off.

        `deadline` is a Unix time. Returns whether the run is complete.
        """
        with blaming_the_mount():
            writer = self._join_epoch(membership)
            writer.notice(f"Selection actor: process {os.getpid()} on {socket.gethostname()}.")
            workers = RayWorkers(writer, WorkerPool(writer, demand, node_checks, self.beat), self.beat)
            loop = Loop(writer, workers, writes_all=writes_all)
            return loop.run(time.monotonic() + deadline - time.time())
