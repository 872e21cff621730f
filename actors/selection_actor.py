"""The selection actor: the generation loop runs in it, and it owns all the other actors."""

import os
import socket
from pathlib import Path

from actors.crew import Crew
from actors.nodes import Vetting
from actors.placement import Demand
from actors.watch import Pulsing, remote
from actors.workers import RayWorkers
from evo.loop import Loop


@remote(num_cpus=0, max_concurrency=2)
class SelectionActor(Pulsing):
    def evolve(self, path: Path, epoch: int, demand: Demand, vetting: Vetting) -> None:
        """All its state is the run folder, so a replacement goes on where it left off."""
        writer = self._enlist(path, epoch)
        writer.notice(f"Selection actor: process {os.getpid()} on {socket.gethostname()}.")
        Loop(writer, RayWorkers(writer, Crew(writer, demand, vetting), self.beat)).run()
