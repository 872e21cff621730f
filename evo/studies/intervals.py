"""What replicates say together: a mean with Student's 95% interval, and a p-value."""

import math
import sys
from collections.abc import Iterable
from functools import cache
from typing import Any, TypedDict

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


def exponentiated(part: Any) -> Any:
    """Return an estimate of a logarithm, or whatever holds some, on the scale of the quantity itself."""
    if isinstance(part, dict):
        return {key: exponentiated(value) for key, value in part.items()}
    if isinstance(part, list):
        return [*map(exponentiated, part)]
    # The interval of two seeds can reach past the largest float.
    return None if part is None else math.exp(min(part, math.log(sys.float_info.max)))


def in_words(replicates: Iterable[float], form: str = ".3f") -> str:
    """As "mean ± margin"."""
    found = estimate(replicates)
    mean, high = found["mean"], found["high"]
    if mean is None:
        return "-"
    return f"{mean:{form}}" if high is None else f"{mean:{form}} ± {high - mean:{form.lstrip('+')}}"


def combined_p(p_values: Iterable[float | None]) -> float | None:
    """Fisher's: the chance that as many uniform numbers have so small a product. None is left out."""
    known = [p for p in p_values if p is not None]
    if not known or (surprise := -sum(map(math.log, known))) == 0:
        return 1.0 if known else None
    terms = (k * math.log(surprise) - math.lgamma(k + 1) - surprise for k in range(len(known)))
    return min(sum(map(math.exp, terms)), 1.0)


@cache
def t_95(degrees: int) -> float:
    """The t within ± which Student's distribution has 95% of its mass."""
    # With t = sqrt(degrees) tan(angle), the density is cos(angle)^(degrees - 1) on a finite range.
    angles = np.linspace(0, math.pi / 2, 100_001)
    density = np.cos(angles) ** (degrees - 1)
    mass = np.cumsum(density) - (density + density[0]) / 2
    return math.sqrt(degrees) * math.tan(np.interp(0.95, mass / mass[-1], angles))
