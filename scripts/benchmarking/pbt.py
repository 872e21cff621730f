"""The second baseline: an ordinary module under Ray Tune's synchronous population-based training.

With `reuse_actors` alone, Tune still ends its actors at each generation's barrier, and the next ones spend
seconds on importing torch. `_Founders`, `_Scheduler` and the wait in `setup` keep the same actors throughout.
"""

import io
import logging
import os
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining
from ray.tune.search import BasicVariantGenerator
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from benchmarking.work import CORES, SIZE, WARM_UP, per_generation

# Tune at its fastest: no log files and no snapshots of the experiment, with as many actors as cores.
_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "3600",
    "TUNE_MAX_PENDING_TRIALS_PG": str(CORES),
    "TUNE_WARN_THRESHOLD_S": "3600",
}


class Subject(Protocol):
    def build(self) -> torch.nn.Module: ...

    def develop(self, model: Any, alpha: float, rng: np.random.Generator) -> float:
        """One individual's work in a generation. Returns its risk."""


class Individual(tune.Trainable):
    def setup(self, config: dict[str, Any], subject: Subject, roll: Path) -> None:  # type: ignore[override]
        logging.disable(logging.WARNING)
        # Tune cancels an actor that is still starting as soon as another is free.
        (roll / str(os.getpid())).touch()
        deadline = time.monotonic() + 120
        while len(list(roll.iterdir())) < CORES and time.monotonic() < deadline:
            time.sleep(0.005)
        self.subject, self.model, self.rng = subject, subject.build(), np.random.default_rng()

    def step(self) -> dict[str, float]:
        started = time.time()
        risk = self.subject.develop(self.model, self.config["alpha"], self.rng)
        return {"risk": risk, "started": started, "ended": time.time(), "pid": os.getpid()}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        np.save(Path(checkpoint_dir, "weights.npy"), parameters_to_vector(self.model.parameters()).detach())

    def load_checkpoint(self, checkpoint: Any) -> None:
        vector_to_parameters(
            torch.from_numpy(np.load(Path(checkpoint, "weights.npy"))), self.model.parameters()
        )

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """The actor goes on with another trial: a founder, unless a checkpoint is loaded next."""
        self.model = self.subject.build()
        return True


class _Founders(BasicVariantGenerator):
    """It never runs out, as Tune keeps no idle actor once a search has finished."""

    _given = 0

    def next_trial(self) -> Any:
        self._given += 1
        return super().next_trial() if self._given <= SIZE else None


class _Scheduler(PopulationBasedTraining):
    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        super().on_trial_add(tune_controller, trial)
        tune_controller._actor_cache.increase_max(trial.placement_group_factory)

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        """With no actor free, Tune would request a new one, only to cancel it later."""
        free = tune_controller._actor_cache.num_cached_objects
        return super().choose_trial_to_run(tune_controller) if free else None


class _Results(tune.Stopper):
    def __init__(self, generations: int) -> None:
        self.generations: list[list[dict[str, Any]]] = [[] for _ in range(generations + 1)]

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        if result["training_iteration"] <= len(self.generations):
            self.generations[result["training_iteration"] - 1].append(result)
        return False

    def stop_all(self) -> bool:
        return len(self.generations[-1]) >= SIZE


def timed(subject: Subject, generations: int, folder: Path) -> tuple[float, float]:
    """The seconds of a generation, and those that each core spends on the models. Ray must be running."""
    results = _evolve(subject, generations, folder)
    counted = [result for each in results[WARM_UP + 1 :] for result in each]
    if (actors := len({result["pid"] for result in counted})) != CORES:
        print(f"Tune went through {actors} actors, whose starts count against it.", file=sys.stderr)
    computing = np.mean([result["ended"] - result["started"] for result in counted]) * SIZE / CORES
    return per_generation([max(result["ended"] for result in each) for each in results]), float(computing)


def _evolve(subject: Subject, generations: int, folder: Path) -> list[list[dict[str, Any]]]:
    """The results of each generation."""
    os.environ.update(_SETTINGS)
    logging.getLogger("ray.tune").setLevel(logging.ERROR)
    results, roll = _Results(generations), folder / "actors"
    roll.mkdir(parents=True)
    scheduler = _Scheduler(
        time_attr="training_iteration",
        perturbation_interval=1,
        hyperparam_mutations={"alpha": tune.uniform(0, 1)},
        custom_explore_fn=lambda config: {"alpha": min(config["alpha"], 1.0)},
        log_config=False,
        synch=True,
    )
    tuner = tune.Tuner(
        tune.with_resources(tune.with_parameters(Individual, subject=subject, roll=roll), {"cpu": 1}),
        param_space={"alpha": tune.uniform(0, 0.3)},
        tune_config=tune.TuneConfig(
            metric="risk",
            mode="min",
            scheduler=scheduler,
            search_alg=_Founders(),
            num_samples=SIZE,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            storage_path=str(folder),
            stop=results,
            failure_config=tune.FailureConfig(fail_fast=True),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
        ),
    )
    with redirect_stdout(io.StringIO()):  # Tune prints a banner even when it is told to be silent.
        grid = tuner.fit()
    if grid.errors:
        raise grid.errors[0]
    if (sizes := {len(generation) for generation in results.generations}) != {SIZE}:
        raise RuntimeError(f"Tune's generations had {sizes} results, not {SIZE} each")
    return results.generations
