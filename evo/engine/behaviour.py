"""Which worlds a model tells apart, judged by its next-token predictions."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ecology import format_partition
from ecology.divergence import pairwise_js
from ecology.partitions import components

CALIBRATION_PREFIXES = 10_000
"""The most prefixes from which the halves are drawn."""
_SPLITS, _HALF, _PERCENTILE = 30, 100, 95

Predictions = Sequence[NDArray[np.floating]]
"""For each prefix length, next-token probabilities [prefix, token]."""


def average(predictions: Predictions) -> NDArray[np.float64]:
    """[length, token]"""
    means = np.stack([rows.mean(axis=0, dtype=np.float64) for rows in predictions])
    normalised: NDArray[np.float64] = means / means.sum(axis=1, keepdims=True)
    return normalised


def distances(averages: Sequence[NDArray[np.float64]]) -> list[float]:
    """The JS between each two averages, as a mean over lengths: the upper triangle, row by row."""
    table = np.stack(averages)
    pairs = np.triu_indices(len(table), 1)
    if not np.isfinite(table).all():
        return [np.nan] * len(pairs[0])
    return [float(distance) for distance in pairwise_js(table)[pairs]]


def calibrate(predictions: Predictions, rng: np.random.Generator) -> float:
    """Tau: a high percentile of the distance between two samples of one world."""
    found = []
    for _ in range(_SPLITS):
        drawn = [rows[rng.permutation(len(rows))[: 2 * _HALF]] for rows in predictions]
        found += distances([average([rows[half::2] for rows in drawn]) for half in (0, 1)])
    return float(np.percentile(found, _PERCENTILE))


def induced_partition(worlds: Sequence[str], pairs: Sequence[float], tau: float) -> tuple[str, int] | None:
    """The connected components of "distance <= tau", and their number.

    A model that predicts NaN has none. It would otherwise seem to separate every world, the best score.
    """
    if np.isnan(pairs).any():
        return None
    linked = np.eye(len(worlds), dtype=bool)
    linked[np.triu_indices(len(worlds), 1)] = np.asarray(pairs) <= tau
    cells = components(linked | linked.T)
    return format_partition([[worlds[index] for index in cell] for cell in cells]), len(cells)
