"""A user's own module: under Ray Tune, and as an organism with and without stacks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

import actors
import evo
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
from evo.organisms.loading import open_organism
from evo.storage.run import StoredRun

# The second number of steps is the default of `development.steps`.
CASES = (
    ("Perceptron", "MLP", STEPS),
    ("Transformer", "Transformer", STEPS),
    ("Transformer", "Transformer", 100),
)


@dataclass
class _Subject:
    """A run's organism, without its stacks, in a plain loop with fused AdamW."""

    run: Path

    @cached_property
    def _organism(self) -> Any:
        return open_organism(StoredRun(self.run), torch.device("cpu"))

    def build(self) -> torch.nn.Module:
        return self._organism.build()

    def develop(self, model: torch.nn.Module, alpha: float, rng: np.random.Generator) -> float:
        optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0, fused=True)
        for _ in range(self._organism.config.development.steps):
            self._organism.loss(model, {"alpha": alpha}, rng).backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            for weight in model.parameters():
                weight.add_(torch.randn_like(weight), alpha=NOISE)
            return float(self._organism.evaluate(model, {})["loss"])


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
        "resources": {"device": "cpu"},
    }

    def new_run(own: dict[str, int]) -> Path:
        return evo.create(config, bench.new_folder(), overrides=own)

    def ours(own: dict[str, int]) -> float:
        actors.evolve(run := new_run(own), workers=CORES)
        return per_generation(commit_times(run))

    unstacked = {"task.stack": 1, "generations": timed}
    jobs = {
        "tuned": lambda: pbt.timed(_Subject(new_run(unstacked)), timed, bench.new_folder()),
        "unstacked": lambda: ours(unstacked),
        "stacked": lambda: ours({"generations": 2 * timed}),
    }
    taken = medians(jobs, bench.scaled(3))
    tuned, computing = taken.pop("tuned")
    yield row(f"{name}, Ray Tune's PBT", duration(tuned))
    yield row("… of which each core spends on the models", duration(computing))
    for way, seconds in taken.items():
        yield row(f"… {way}, on {CORES} Ray workers", duration(seconds))
        yield ratio(f"Ray Tune ÷ {way}", tuned / seconds, at_least=3 if way == "stacked" else 1)
