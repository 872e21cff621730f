"""Fitness shared over cases, after M2N2 (Abrantes, Lange and Tang, 2025). Arrays are [individual, case]."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def shared(scores: Floats, strength: float) -> Floats:
    """Each score over its case's total, to the power `strength`. A case without a score gives nothing."""
    totals = scores.sum(0)
    divided: Floats = scores / np.where(totals > 0, totals, 1) ** strength
    return divided


def standings(shared_scores: Floats) -> Floats:
    """Lower is better, and exp(-standing) is the sum. One who scores nowhere is last, but is no failure."""
    found: Floats = -np.log(np.maximum(shared_scores.sum(1), 1e-300))
    return found


def complementarity(shared_scores: Floats, parent: int) -> Floats:
    """How much each has on the cases where it has more than the parent."""
    found: Floats = np.maximum(shared_scores - shared_scores[parent], 0).sum(1)
    return found
