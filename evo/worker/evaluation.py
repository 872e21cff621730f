"""Evaluating a model: its metrics, and how its predictions differ between worlds."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from evo.config import Config
from evo.corpora.empirical import PREFIX_LENGTHS
from evo.engine import behaviour
from evo.engine.births import Measurement
from evo.organisms.interface import Organism
from evo.population.traits import Traits
from evo.randomness import stream
from evo.trainers.faults import is_fault_of_the_device
from evo.trainers.models import has_nan_weights
from evo.trainers.process import seed_from, seed_globals_with


def evaluation_seed(config: Config, generation: int) -> int:
    """All who are compared are evaluated on the same random numbers, so equal weights have equal metrics."""
    return seed_from(
        stream(
            config.seed,
            "evaluate",
            generation if config.evaluation.resample or config.evaluation.opponents else 0,
        )
    )


@torch.no_grad()
def measure(organism: Organism, model: torch.nn.Module, traits: Traits, generation: int = 0) -> Measurement:
    """Evaluate one model outside a birth, as it would be in this generation."""
    seed_globals_with(evaluation_seed(organism.config, generation), organism.device)
    measured = measurement_of(organism, lambda: nullcontext(model), organism.evaluate(model.eval(), traits))
    return as_nan(measured, []) if has_nan_weights(model) else measured


def as_nan(measured: Measurement, warnings: list[str]) -> Measurement:
    """All that is measured of a model with NaN weights is NaN, as even an accuracy would mislead."""
    if all(map(math.isfinite, measured.metrics.values())):
        warnings.append(
            "an individual has NaN weights, so its metrics count as NaN, and it can be neither a parent nor "
            "the best: lower the learning rate, or set optimizer.clip_norm"
        )
    scores = None if measured.scores is None else np.full_like(measured.scores, math.nan)
    distances = [math.nan] * len(measured.distances)
    return Measurement(dict.fromkeys(measured.metrics, math.nan), distances, scores)


def measurement_of(
    organism: Organism, module: Callable[[], AbstractContextManager[torch.nn.Module]], reported: Any
) -> Measurement:
    """Check what `evaluate` has reported, and add the distances between worlds if the run measures them."""
    config = organism.config
    cases, scores = config.selection.sharing, None
    if cases and isinstance(reported, Mapping) and cases in reported:
        scores = _scores(cases, reported[cases])
        reported = {**reported, cases: scores.mean()}
    try:
        metrics = {str(name): float(value) for name, value in reported.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        if is_fault_of_the_device(error):  # Reading a value is where a GPU's errors show.
            raise
        raise TypeError(
            f"evaluate() must return a dict of single numbers, not {reported!r:.200}. "
            "Only the name in selection.sharing may have an array"
        ) from error
    if not config.ecology.measure:
        return Measurement(metrics, scores=scores)
    with module() as model:
        averages = [mean_predictions(organism, model.eval(), world) for world in organism.worlds]
    return Measurement(metrics, behaviour.distances(averages), scores)


def _scores(name: str, given: Any) -> np.ndarray:
    scores = np.array(
        given.detach().cpu().double().numpy() if isinstance(given, torch.Tensor) else given, np.float64
    )
    if scores.ndim != 1 or not scores.size:
        raise TypeError(
            f"selection.sharing needs {name} to have a score for each case, not the shape {scores.shape}"
        )
    if (scores < 0).any():
        raise ValueError(
            f"selection.sharing needs scores that are not negative, and {name} has {np.nanmin(scores):g}"
        )
    return scores


def mean_predictions(organism: Organism, model: torch.nn.Module, world: str) -> np.ndarray:
    """Return the mean next-token probabilities on a world's held-out prefixes: [prefix length, token]."""
    limit = organism.config.ecology.prefixes
    return behaviour.average(list(organism.predictions(model, world, PREFIX_LENGTHS, limit)))


def calibrated_tau(organism: Organism, model: torch.nn.Module) -> float:
    """Return the distance that this model sees between two samples of the first world."""
    with torch.no_grad():
        predictions = organism.predictions(
            model.eval(), organism.worlds[0], PREFIX_LENGTHS, behaviour.CALIBRATION_PREFIXES
        )
        return behaviour.calibrate(list(predictions), stream(organism.config.seed, "halves"))
