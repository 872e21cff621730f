"""A mean with Student's 95% interval."""

import math
from collections.abc import Iterable
from functools import cache
from typing import TypedDict

import numpy as np


class Estimate(TypedDict):
    """`low` and `high` are None with fewer than two values, and `mean` with none."""

    mean: float | None
    low: float | None
    high: float | None
    values: list[float | None]


def estimate(replicates: Iterable[float]) -> Estimate:
    """What is not finite is listed as None, and left out."""
    values = [float(value) if math.isfinite(value) else None for value in replicates]
    known = np.array([value for value in values if value is not None])
    mean = float(known.mean()) if len(known) else None
    if mean is None or len(known) < 2:
        return {"mean": mean, "low": None, "high": None, "values": values}
    margin = t_95(len(known) - 1) * float(known.std(ddof=1)) / math.sqrt(len(known))
    return {"mean": mean, "low": mean - margin, "high": mean + margin, "values": values}


@cache
def t_95(degrees: int) -> float:
    """The t within ± which Student's distribution has 95% of its mass."""
    # With t = sqrt(degrees) tan(angle), the density is cos(angle)^(degrees - 1) on a finite range.
    angles = np.linspace(0, math.pi / 2, 100_001)
    density = np.cos(angles) ** (degrees - 1)
    mass = np.cumsum(density) - (density + density[0]) / 2
    return math.sqrt(degrees) * math.tan(np.interp(0.95, mass / mass[-1], angles))
