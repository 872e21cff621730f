"""The engine's own cost: against EvoTorch, and from a command to its first result."""

import subprocess
import sys
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

import evo
from benchmarking.modules import Perceptron
from benchmarking.work import (
    CORES,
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

_STRATEGY_SIZE, _SIGMA = 100, 0.01


def strategy(bench: Bench) -> Iterator[str]:
    """Tournaments, Gaussian noise and no gradients, on the MLP and in one process."""
    if not find_spec("evotorch"):
        yield row("Evolution strategy", "it needs `pip install evotorch`")
        return
    generations = 1 + bench.scaled(20)
    settings = {
        "generations": generations,
        "task.stack": 1,
        "population.size": _STRATEGY_SIZE,
        "development.steps": 0,
        "mutation.weight_sigma": _SIGMA,
        "selection": {"scheme": "tournament", "tournament_size": 4},
        "resources.device": "cpu",
    }

    def new_run() -> Path:
        return evo.create({}, bench.new_folder(), organism=Perceptron, overrides=settings)

    def here() -> tuple[float, float, float, int]:
        evo.evolve(run := new_run())
        seconds, genealogy = per_generation(commit_times(run)) / _STRATEGY_SIZE, evo.open_genealogy(run)
        size = next((run / "weights").glob("*/*.safetensors")).stat().st_size
        return seconds, genealogy.best()["risk"], seconds * genealogy.status()["time_shares"]["storage"], size

    found = medians({"here": here, "EvoTorch": lambda: _evotorch(new_run(), generations)}, bench.scaled(3))
    (ours, our_loss, storing, size), (theirs, their_loss) = found.values()
    yield row("Evolution strategy, an individual: EvoTorch", duration(theirs))
    yield row("… here", duration(ours))
    yield row(f"… of which storing its {size / 1000:.0f} kB and loading its parent's", duration(storing))
    yield row("… the best loss: EvoTorch, here", f"{their_loss:.2f}, {our_loss:.2f}")
    yield ratio("EvoTorch ÷ here", theirs / ours)


def _evotorch(run: Path, generations: int) -> tuple[float, float]:
    """The seconds of an evaluation, with all around it, and the best loss."""
    import evotorch
    from evotorch.algorithms import GeneticAlgorithm
    from evotorch.neuroevolution import NEProblem
    from evotorch.operators import CopyingOperator, GaussianMutation

    evotorch.tools.set_default_logger_config("evotorch", "ERROR", override=True)
    organism, evaluations = open_organism(StoredRun(run), torch.device("cpu")), []

    @torch.no_grad()
    def loss(model: torch.nn.Module) -> float:
        evaluations.append(float(organism.evaluate(model, {})["loss"]))
        return evaluations[-1]

    class Tournaments(CopyingOperator):
        def _do(self, batch: evotorch.SolutionBatch) -> evotorch.SolutionBatch:
            entrants = torch.randint(len(batch), (len(batch), 4))
            return batch.take(entrants.gather(1, batch.evals[:, 0][entrants].argmin(1, keepdim=True))[:, 0])

    problem = NEProblem("min", organism.build(), loss, initial_bounds=(-0.1, 0.1))
    operators = [Tournaments(problem), GaussianMutation(problem, stdev=_SIGMA)]
    search = GeneticAlgorithm(
        problem, operators=operators, popsize=_STRATEGY_SIZE, elitist=False, re_evaluate=False
    )
    search.step()
    before, started = len(evaluations), time.perf_counter()
    search.run(generations - 1)
    return (time.perf_counter() - started) / (len(evaluations) - before), min(evaluations)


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
