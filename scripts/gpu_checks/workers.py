"""Two of Ray's workers on the one device, of which one is killed."""

import os
import re
import signal

import pyarrow as pa

import actors
from evo.storage.run import StoredRun
from gpu_checks.organisms import Adapted
from gpu_checks.own import OWN
from gpu_checks.trial import Findings, Trial, are_equal, individuals


def ray(trial: Trial) -> Findings:
    settings = OWN | {"generations": 6, "population.size": 4, "reproduction.parents": 2}
    settings |= {"reproduction.method": "average", "founders.steps": 0}
    run = trial.create("on Ray", {}, settings | {"resources.gpus_per_worker": 0.5}, organism=Adapted)

    def said(pattern: str) -> list[str]:
        return re.findall(pattern, "\n".join(StoredRun(run).notices()[0]))

    def kill_one(rows: pa.Table) -> None:
        if rows["generation"][0].as_py() == 1:
            os.kill(int(said(r"Lineage actor: process (\d+)")[0]), signal.SIGKILL)

    actors.evolve(run, workers=2, on_generation=kill_one)
    yield f"Ray's workers compute on {trial.device}", set(said(r"computing on (\w+)")) == {trial.device}
    yield "one that is killed is replaced", bool(said("Replacing"))
    alone = trial.evolved("alone", {}, settings, organism=Adapted)
    yield "and the run equals one in a single process", are_equal(individuals(run), alone)
