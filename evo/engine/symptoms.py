"""Signs in a finished generation that the run is not doing what was meant. Each is reported once a start."""

import re
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from evo.engine.births import Outcome, Stored
from evo.population import selection, strategy
from evo.population.selection import Selection

# Above this share of the population, the effective size means that drift decides nearly all.
_NEARLY_NEUTRAL = 0.98
_GENERATIONS_JUDGED = 5


class Symptoms:
    def __init__(self, chosen: Selection, generations: int) -> None:
        self._last_generation = generations
        self._selection = chosen.model_copy(update={"elites": 0})
        self._shares: deque[float] = deque(maxlen=_GENERATIONS_JUDGED)
        self._flat = 0
        """For how many generations all of a strategy's members have had one risk."""
        self._reported: set[str] = set()

    def new(self, table: pa.Table, outcomes: Sequence[Outcome], stored: Sequence[Stored]) -> list[str]:
        generation, risks = table["generation"][0].as_py(), table["risk"].to_numpy()
        finite = np.isfinite(risks)
        found = dict(_nan_weights(generation, stored, finite))
        if generation < self._last_generation:  # Nobody is selected from the last.
            found |= self._weak_selection(risks[finite])
        if self._selection.scheme == "es":
            found |= self._no_steps(risks)
        # Messages that differ in their numbers alone are one.
        found |= {re.sub(r"[-+.\de]*\d", "", text): text for outcome in outcomes for text in outcome.warnings}
        fresh = [message for kind, message in found.items() if kind not in self._reported]
        self._reported |= found.keys()
        return fresh

    def _no_steps(self, risks: np.ndarray) -> Iterator[tuple[str, str]]:
        self._flat = 0 if strategy.coefficients(risks, 1).any() else self._flat + 1
        if self._flat >= min(_GENERATIONS_JUDGED, max(self._last_generation, 1)):
            yield (
                "flat",
                f"all members have had the same {self._selection.goal.name} for {self._flat} generations, "
                "so the centre takes no step: raise mutation.weight_sigma, or give partial credit",
            )

    def _weak_selection(self, risks: np.ndarray) -> Iterator[tuple[str, str]]:
        chosen, count = self._selection, len(risks)
        if (
            chosen.scheme != "wright-fisher"
            or chosen.sharing
            or not chosen.strength
            or chosen.sets_its_strength
            or risks.min() == risks.max()
        ):
            return
        self._shares.append(1 / np.mean(selection.fitness(chosen, risks, count) ** 2))
        if min(self._shares) > _NEARLY_NEUTRAL:
            spread = risks.std()
            key, remedy = "ceiling", "lower it"
            if chosen.form == "exponential":
                key, remedy = "strength", f"try a strength near {1 / spread:.2g}"
            yield (
                "weak",
                f"selection.{key} = {getattr(chosen, key):g} hardly selects among risks with an sd of "
                f"{spread:.2g}: the effective size is {self._shares[-1] * count:.2f} of {count}, which is "
                f'nearly pure drift; {remedy}, or selection.scheme = "rank"',
            )


def _nan_weights(generation: int, stored: Sequence[Stored], finite: np.ndarray) -> Iterator[tuple[str, str]]:
    count = sum(one.nan_weights for one, fertile in zip(stored, finite, strict=True) if fertile)
    if count:
        yield (
            "all NaN" if count == finite.sum() else "some NaN",
            f"in generation {generation}, {count} of {len(stored)} individuals have NaN in a buffer or a "
            "frozen parameter, and a finite risk: unless it is there on purpose, let evaluate() return NaN",
        )
