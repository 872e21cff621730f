"""How long births will take, from how their traits have gone with the time so far. It only orders a queue."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from evo.engine.births import Birth
from evo.population.traits import Trait

_REMEMBERED = 256
_RIDGE = 0.01
_SHORTEST = 1e-6


class Lengths:
    """A ridge regression of the logarithm of the time."""

    def __init__(self, traits: Mapping[str, Trait]) -> None:
        self._traits = traits
        self._observed = 0
        self._table = np.zeros(0)
        """A ring of rows, each the logarithm of a birth's time and then its features."""

    def observe(self, birth: Birth, seconds: float) -> None:
        if birth.is_individual and birth.role != "elite":
            row = [math.log(max(seconds, _SHORTEST)), *self._features(birth)]
            if not self._observed:
                self._table = np.zeros((_REMEMBERED, len(row)))
            self._table[self._observed % _REMEMBERED] = row
            self._observed += 1

    def relative(self, births: Sequence[Birth]) -> list[float]:
        """Positive numbers in proportion to the expected times. An elite does not train."""
        logs = np.zeros(len(births))
        if self._observed:
            times, seen = self._table[: self._observed, 0], self._table[: self._observed, 1:]
            seen = seen - seen.mean(0)
            slopes = np.linalg.solve(seen.T @ seen + _RIDGE * np.eye(seen.shape[1]), seen.T @ times)
            logs = np.array([self._features(birth) for birth in births]) @ slopes
        lengths = np.maximum(np.exp(logs - logs.max()), _SHORTEST).tolist()
        return [_SHORTEST if b.role == "elite" else x for b, x in zip(births, lengths, strict=True)]

    def _features(self, birth: Birth) -> list[float]:
        features = [float(birth.role == "founder")]
        for name, trait in self._traits.items():
            value = birth.traits[name]
            features += [float(value == choice) for choice in trait.choices or ()]
            if isinstance(value, int | float):
                span = [end for end in trait.choices or trait.bounds if isinstance(end, int | float)]
                features.append(_place(value, min(span), max(span)))
        return features


def _place(value: float, low: float, high: float) -> float:
    """From 0 to 1 within the range, by ratios where those are defined: time goes with a batch's size."""
    if min(low, value) > 0:
        value, low, high = map(math.log, (value, low, high))
    return (value - low) / (high - low) if 0 < high - low < math.inf else 0
