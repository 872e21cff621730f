"""The time from a command to its first result."""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarking.work import (
    CORES,
    Bench,
    commit_times,
    duration,
    row,
)


def startup(bench: Bench) -> Iterator[str]:
    evoctl, firsts, rounds = [sys.executable, "-m", "evoctl"], [], bench.scaled(3)
    for _ in range(rounds):
        run, started = bench.new_folder(), time.time()
        options = ["--workers", str(CORES), "--set", "generations=1", "--set", "resources.device=cpu"]
        _output([*evoctl, "run", "quickstart", "--out", run, *options])
        firsts.append(commit_times(run)[1] - started)
    yield row(
        f"`evoctl run quickstart` to generation 1, on {CORES} Ray workers", duration(float(np.median(firsts)))
    )
    others = {
        "`import torch` alone": [sys.executable, "-c", "import torch"],
        "`evoctl status`": [*evoctl, "status", run],
        "`evoctl lineage best`": [*evoctl, "lineage", "best", run],
    }
    for name, command in others.items():
        taken = []
        for _ in range(rounds):
            started = time.time()
            _output(command)
            taken.append(time.time() - started)
        yield row(name, duration(float(np.median(taken))))


def _output(command: list[str | Path]) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout
