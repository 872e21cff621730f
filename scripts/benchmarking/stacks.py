"""A user's own module: under Ray Tune, and as an organism with and without stacks."""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import actors
import evo
from actors.private_ray import environment_with
from benchmarking import pbt
from benchmarking.work import (
    CORES,
    NOISE,
    RATE,
    SIZE,
    STEPS,
    WARM_UP,
    Bench,
    commit_times,
    duration,
    medians,
    per_generation,
    ratio,
    row,
)

_TARGETS = {"unstacked": 1, "stacked and compiled": 4}
# The second number of steps is the default of `development.steps`.
CASES = (
    ("Perceptron", "MLP", STEPS),
    ("Transformer", "Transformer", STEPS),
    ("Transformer", "Transformer", 100),
)


def stacking(bench: Bench) -> Iterator[str]:
    with actors.cluster(cpus=CORES, gpus=0):
        for case in CASES:
            yield from _compared(bench, *case)


def _compared(bench: Bench, organism: str, name: str, steps: int) -> Iterator[str]:
    name, timed = f"{name} of {steps} steps", WARM_UP + bench.scaled(max(160 // steps, 3))
    config = {
        "organism": f"benchmarking.modules:{organism}",
        "population": {"size": SIZE},
        "development": {"steps": bench.scaled(steps), "lr": RATE},
        "traits": {"alpha": {"low": 0.0, "high": 1.0}},
        "mutation": {"weight_sigma": NOISE},
        "selection": {"scheme": "rank"},
        "optimizer": {"inherit": False},
        "resources": {"device": "cpu", "compile": False},
    }

    def new_run(settings: dict[str, object]) -> Path:
        return evo.create(config, bench.new_folder(), overrides=settings)

    def ours(settings: dict[str, object]) -> float:
        actors.evolve(run := new_run(settings), workers=CORES)
        return per_generation(commit_times(run))

    unstacked, stacked = {"task.stack": 1, "generations": timed}, {"generations": 2 * timed}
    jobs = {
        "tuned": lambda: pbt.timed(pbt.OrganismSubject(new_run(unstacked)), timed, bench.new_folder()),
        "unstacked": lambda: ours(unstacked),
        "stacked": lambda: ours(stacked),
        "stacked and compiled": lambda: ours(stacked | {"resources.compile": not bench.smoke}),
    }
    taken = medians(jobs, bench.scaled(3))
    tuned, computing = taken.pop("tuned")
    yield row(f"{name}, Ray Tune's PBT", duration(tuned))
    yield row("… of which each core spends on the models", duration(computing))
    for way, seconds in taken.items():
        yield row(f"… {way}, on {CORES} Ray workers", duration(seconds))
        yield ratio(f"Ray Tune ÷ {way}", tuned / seconds, at_least=_TARGETS.get(way))

    def to_first_commit(is_compiled: bool) -> float:
        started = time.time()
        with environment_with({"TORCHINDUCTOR_CACHE_DIR": str(bench.new_folder())}):
            run = new_run({"generations": 0, "resources.compile": is_compiled})
            subprocess.run(
                [sys.executable, "-m", "evoctl", "resume", run, "--workers=0"],
                capture_output=True,
                check=True,
            )
        return commit_times(run)[0] - started

    yield row(
        "… compiling, with an empty cache",
        duration(to_first_commit(not bench.smoke) - to_first_commit(False)),
    )
