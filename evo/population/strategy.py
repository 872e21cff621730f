"""An evolution strategy: slot 0 is the centre, and the other slots are members, the centre plus noise.

The update is that of Qiu et al., Evolution Strategies at Scale (arXiv 2509.24372).
"""

import numpy as np
from pydantic import Field

from evo.population.selection import Floats
from evo.settings import Settings


class Strategy(Settings):
    """The `[es]` table."""

    step: float | None = Field(None, gt=0)
    """By default it is half of `mutation.weight_sigma`."""


def coefficients(risks: Floats, step: float) -> Floats:
    """Return by slot how much of each one's standard noise the centre gains: step / N times its z-score.

    A member without a finite risk counts as the worst. Where all are equal, there is no step.
    """
    is_finite = np.isfinite(risks[1:])
    members = np.where(is_finite, risks[1:], risks[1:][is_finite].max(initial=-np.inf))
    if members.min() == members.max():
        return np.zeros(len(risks))
    members = members / np.abs(members).max()  # So that no square overflows.
    return np.append(0, step / len(members) * (members.mean() - members) / members.std())
