"""The work that every contender does, and how it is timed and reported."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch

import evo
from evo.locations import Address
from evo.organisms.loading import open_organism
from evo.organisms.microgpt.tasks import Task
from evo.storage.run import StoredRun

ROOT = Path(__file__).parents[2]
SIZE, STEPS, EVALUATED = 20, 20, 200
RATE, NOISE, INIT_SD = 0.005, 0.001, 0.02
CORES = 2
WARM_UP = 1
"""Generations after the founders that are not timed."""
SETTINGS = {
    "population.size": SIZE,
    "development.steps": STEPS,
    "development.lr": RATE,
    "task.init_sd": INIT_SD,
    "mutation.weight_sigma": NOISE,
    "evaluation.sequences": EVALUATED // 2,
    "optimizer.inherit": False,
    "resources.device": "cpu",
}


@dataclass(frozen=True)
class Bench:
    folder: Path
    smoke: bool
    runs: Address | None = None
    """For the large models, in place of the folder."""

    def scaled(self, amount: int, least: int = 1) -> int:
        return max(amount // 20, least) if self.smoke else amount

    def new_folder(self) -> Path:
        return self.folder / uuid.uuid4().hex

    def new_run(self, generations: int, overrides: dict[str, Any] | None = None) -> Path:
        """`quickstart`, whose corpus needs no download. It evaluates both twins of each held-out window."""
        settings = SETTINGS | {"generations": generations}
        return evo.create("quickstart", self.new_folder(), overrides=settings | (overrides or {}))

    @cached_property
    def task(self) -> Task:
        organism: Any = open_organism(StoredRun(self.new_run(0)), torch.device("cpu"))
        task: Task = organism.task
        return task


def per_generation(ends: Sequence[float], warm_up: int = WARM_UP) -> float:
    """The mean time from one generation's end to the next's, the founders being the first.

    Generations that were committed together share the end of the last, so the time counts from such a one.
    """
    first = min(max(index for index, end in enumerate(ends) if end == ends[warm_up]), len(ends) - 2)
    first = (
        max(index for index in range(first + 1) if ends[index] < ends[-1]) if ends[0] < ends[-1] else first
    )
    return (ends[-1] - ends[first]) / (len(ends) - 1 - first)


def commit_times(run: Path) -> list[float]:
    """Return one for each generation."""
    return pq.read_table(run / "individuals", filters=[("slot", "=", 0)])["time_committed"].to_pylist()


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def row(name: str, result: str) -> str:
    return f"| {name} | {result} | |"


def ratio(name: str, value: float, *, at_least: float | None = None, at_most: float | None = None) -> str:
    met = (at_least or 0) <= value <= (at_most or value)
    if not (at_least or at_most):
        return f"| **{name}** | **{value:.2f}** | |"
    target = f"at least {at_least}" if at_least else f"at most {at_most}"
    return f"| **{name}** | **{value:.2f}** | {target}: {'met' if met else 'MISSED'} |"


def medians(jobs: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, Any]:
    """Of what each job returns. They take turns, so that a slow spell of the machine falls on all."""
    found = [[job() for job in jobs.values()] for _ in range(rounds)]
    return {name: np.median(own, axis=0) for name, own in zip(jobs, zip(*found, strict=True), strict=True)}


def in_turns(
    bench: Bench, bare_birth: Callable[[], float], run: Path, generations: int
) -> tuple[float, float]:
    """The median seconds of a bare loop's birth and of a new run's, which gains `generations` a turn."""
    size, bare, ours = StoredRun(run).config.population.size, [], []
    bare_birth()
    for _ in range(bench.scaled(3)):  # They take turns, so that a slow spell of the machine falls on both.
        bare += [bare_birth() for _ in range(size * generations // 2)]
        first = len(commit_times(run)) if ours else 0
        evo.evolve(run, generations=first + generations)
        ours.append(per_generation(commit_times(run)[first:], 0) / size)
    return float(np.median(bare)), float(np.median(ours))
