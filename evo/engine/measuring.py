"""Evaluating a model: its metrics, and how its predictions differ between worlds."""

import numpy as np
import torch

from evo.corpora.empirical import PREFIX_LENGTHS
from evo.engine import behaviour
from evo.engine.births import Measurement
from evo.engine.devices import seed_globals
from evo.organisms.interface import Organism
from evo.population.traits import Traits
from evo.randomness import stream


def measure(organism: Organism, model: torch.nn.Module, traits: Traits) -> Measurement:
    config = organism.config
    # Everybody is evaluated on the same random numbers, so equal weights have equal metrics.
    seed_globals(stream(config.seed, "evaluate"), organism.device)
    with torch.no_grad():
        reported = organism.evaluate(model.eval(), traits)
        try:
            metrics = {str(name): float(value) for name, value in reported.items()}
        except (AttributeError, TypeError, ValueError, RuntimeError) as error:
            raise TypeError(
                f"evaluate() must return a dict of single numbers, not {reported!r:.200}"
            ) from error
        if not config.ecology.measure:
            return Measurement(metrics)
        averages = [mean_predictions(organism, model, world) for world in organism.worlds]
    return Measurement(metrics, behaviour.distances(averages))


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
