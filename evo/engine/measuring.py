"""Evaluating a model: its metrics, and how its predictions differ between worlds."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from evo.corpora.empirical import PREFIX_LENGTHS
from evo.engine import behaviour
from evo.engine.births import Measurement
from evo.organisms.interface import Organism
from evo.organisms.seeding import seed_globals_with
from evo.population.traits import Traits
from evo.randomness import stream


def measure(
    organism: Organism, model: torch.nn.Module, traits: Traits, generation: int = 0, reported: Any = None
) -> Measurement:
    """`reported` is the model's part of `evaluate_stack`, if it had one."""
    config = organism.config
    _seed_alike(organism, generation)
    with torch.no_grad():
        if reported is None:
            reported = organism.evaluate(model.eval(), traits)
        cases, scores = config.selection.sharing, None
        if cases and isinstance(reported, Mapping) and cases in reported:
            scores = _scores(cases, reported[cases])
            reported = {**reported, cases: scores.mean()}
        try:
            metrics = {str(name): float(value) for name, value in reported.items()}
        except (AttributeError, TypeError, ValueError, RuntimeError) as error:
            raise TypeError(
                f"evaluate() must return a dict of single numbers, not {reported!r:.200}. "
                "Only the name in selection.sharing may have an array"
            ) from error
        if not config.ecology.measure:
            return Measurement(metrics, scores=scores)
        averages = [mean_predictions(organism, model, world) for world in organism.worlds]
    return Measurement(metrics, behaviour.distances(averages), scores)


def evaluate_stack(
    organism: Organism, models: Mapping[int, torch.nn.Module], generation: int
) -> list[Mapping[str, Any]]:
    """`models` are by slot."""
    _seed_alike(organism, generation)
    with torch.no_grad():
        return organism._evo_evaluate_stack({slot: model.eval() for slot, model in models.items()})


def _seed_alike(organism: Organism, generation: int) -> None:
    """All who are compared are evaluated on the same random numbers, so equal weights have equal metrics."""
    config = organism.config
    seed_globals_with(_seed(config.seed, generation if config.evaluation.resample else 0), organism.device)


@lru_cache(1)
def _seed(seed: int, generation: int) -> int:
    return int(stream(seed, "evaluate", generation).integers(2**63))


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
    """The mean next-token probabilities on a world's held-out prefixes: [prefix length, token]."""
    limit = organism.config.ecology.prefixes
    return behaviour.average(list(organism.predictions(model, world, PREFIX_LENGTHS, limit)))


def calibrated_tau(organism: Organism, model: torch.nn.Module) -> float:
    """The distance that this model sees between two samples of the first world."""
    with torch.no_grad():
        predictions = organism.predictions(
            model.eval(), organism.worlds[0], PREFIX_LENGTHS, behaviour.CALIBRATION_PREFIXES
        )
        return behaviour.calibrate(list(predictions), stream(organism.config.seed, "halves"))
