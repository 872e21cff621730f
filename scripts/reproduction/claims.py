"""Experiments on what the paper only predicts: paired differences, and a verdict on each claim."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes

import evo
from evo.genealogy.statistics import Floats, floats
from evo.studies.intervals import estimate, in_words
from reproduction.experiment import Experiment

SEEDS = 10
LANGUAGES = ("en", "fr", "de", "it", "fi")
ALIKE = 0.02
"""In nats: losses and excesses that differ by less are taken for the same."""
# D, but smaller, with a cap on evaluation, and with a selection that is as strong at any spread of risks.
COMMON = {
    "generations": 30,
    "population.size": 12,
    "evaluation.sequences": 60,
    "ecology": {"measure": True, "tau": 0.0028, "prefixes": 80},
    "selection": {"scheme": "tournament"},
    "checkpoint.keep_every": 0,
}
DRIFT = {"selection": {"scheme": "wright-fisher", "strength": 0}}
HERITABLE_MIX = {f"traits.share_{world}": {"low": 0.0, "high": 1.0, "sigma": 0.15} for world in LANGUAGES}


@dataclass(frozen=True)
class Claim:
    """A line of the table. One without a verdict is there to be read."""

    quantity: str
    difference: str
    expected: str = ""
    verdict: str = ""

    @classmethod
    def shown(cls, quantity: str, differences: Floats) -> Self:
        return cls(quantity, in_words(differences, "+.4f"))

    @classmethod
    def between(cls, quantity: str, differences: Floats, low: float = -np.inf, high: float = np.inf) -> Self:
        """Supported if the whole 95% interval lies between the bounds, and not if all of it lies outside."""
        found, verdict = estimate(differences), "undecided"
        if found["low"] is not None and found["high"] is not None:
            if low < found["low"] and found["high"] < high:
                verdict = "supported"
            elif found["high"] < low or high < found["low"]:
                verdict = "not supported"
        expected = (
            f"below {high:g}"
            if low == -np.inf
            else f"above {low:g}"
            if high == np.inf
            else f"within ±{high:g}"
        )
        return cls(quantity, in_words(differences, "+.4f"), expected, verdict)


class Prediction(Experiment):
    """Each of `conditions` is run on every seed, which gives them the same founders and training steps."""

    needs = ("alice",)

    def conditions(self) -> Mapping[str, Mapping[str, Any]]:
        raise NotImplementedError

    def create(self) -> list[Path]:
        common = COMMON | {"task.corpus": self.setup.corpora["alice"], "task.worlds": LANGUAGES}
        seeds = range(max(round(SEEDS * self.setup.scale), 2))
        self.runs = {
            name: [self.run(f"{name}-{seed}", "languages", {**common, **own, "seed": seed}) for seed in seeds]
            for name, own in self.conditions().items()
        }
        return [run for runs in self.runs.values() for run in runs]

    def values(self, condition: str, column: str = "risk") -> Floats:
        """[seed, generation, slot]"""
        return np.array([_values(run, column) for run in self.runs[condition]])

    def means(self, condition: str, column: str = "risk") -> Floats:
        """[seed, generation]"""
        return np.nanmean(self.values(condition, column), 2)

    def last(self, condition: str, against: str, column: str = "risk") -> Floats:
        """By seed, the difference in the last generation's mean."""
        return self.means(condition, column)[:, -1] - self.means(against, column)[:, -1]

    def draw(self, axes: Axes, title: str, column: str = "risk", names: Sequence[str] = ()) -> None:
        for name in names or self.runs:
            axes.plot(self.means(name, column).mean(0), "--" if name.endswith("drift") else "-", label=name)
        axes.set(title=title, xlabel="generation")


@cache
def _values(run: Path, column: str) -> Floats:
    table = evo.open_genealogy(run).table()
    return floats(table, column).reshape(table["generation"][-1].as_py() + 1, -1)
