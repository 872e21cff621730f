"""Whether a run's winner may only have been lucky, as far as the table can tell."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from evo.genealogy import copies, statistics
from evo.genealogy.snapshot import Snapshot
from evo.storage import individuals

_LEAST_PAIRS = 5
_MEDIAN_GAP = math.sqrt(2) * NormalDist().inv_cdf(0.75)
"""The median distance between two draws of the standard normal distribution."""


@dataclass(frozen=True)
class Luck:
    lead: float
    """Of the winner's risk over the last generation's median."""
    noise: float
    """The standard deviation of the risk among the children of one parent."""


def lead_within_noise(run: Snapshot) -> Luck | None:
    """Return the winner's lead and the noise, if noise alone could give the best of so many that lead.

    Siblings also differ in earnest. Their spread counts as noise only where leads are not inherited: where
    clearly most children of the run's second half are worse than their parents, who were chosen for a lead.
    """
    if run.objectives or run.history.evaluation_shifts:
        return None
    risks, parents = individuals.contending_risks(run.table, run.record), individuals.parent_ids(run.table)
    generations, models = statistics.floats(run.table, "generation"), copies.model_numbers(run.table)
    is_late = (generations > run.last // 2) & np.isfinite(risks) & (models != models[parents])
    children = np.flatnonzero(is_late)
    children = children[np.argsort(parents[children], kind="stable")]
    gaps = np.abs(np.diff(risks[children]))[np.diff(parents[children]) == 0]
    worse = int((risks[children] > risks[parents[children]]).sum())
    # A fair coin would stay within two standard deviations of a half.
    if len(gaps) < _LEAST_PAIRS or worse <= len(children) / 2 + math.sqrt(len(children)):
        return None
    noise = float(np.median(gaps)) / _MEDIAN_GAP
    lead = float(np.median(risks[(generations == run.last) & np.isfinite(risks)])) - run.winner["risk"]
    contenders = int((np.isfinite(risks) & (generations >= run.comparable_since)).sum())
    # The best of so many draws of pure noise stays within this reach 19 times in 20.
    reach = noise * NormalDist().inv_cdf(0.95 ** (1 / contenders))
    return Luck(lead, noise) if 0 < lead <= reach else None
