"""The sentences on which a model is probed and certified."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from evo.organisms.canonicaliser.events import FAMILIES, Events, two_people
from evo.organisms.canonicaliser.grammar import ALL_NAMES, Factor, Grammar, Rows, gathered
from evo.randomness import stream

PAIRS = 300
_PROBE_NAMES = 60


@dataclass(frozen=True)
class Reading:
    """A probe's task: to learn `columns` from one pool of sentences, and read them in another."""

    factor: Factor
    training: str
    testing: str


class Stimuli:
    """Drawn from every split. Probes learn from 60 of the names; tests and pairs use the other 40."""

    def __init__(self, grammar: Grammar, sentences: int, seed: int) -> None:
        self._grammar, self._rng = grammar, stream(seed, "stimuli")
        self.training_names, self.testing_names = np.split(self._rng.permutation(ALL_NAMES), [_PROBE_NAMES])
        tests = sentences // 4
        self.pools: dict[str, Rows] = {
            "some names": grammar.draw(sentences, self._rng, self.training_names),
            "other names": grammar.draw(tests, self._rng, self.testing_names),
            "all names": grammar.draw(sentences, self._rng),
            "all names again": grammar.draw(tests, self._rng),
        }
        # No probe can read a name that it has never seen.
        self.readings = {
            name: Reading(factor, "all names", "all names again")
            if factor.holds_names
            else Reading(factor, "some names", "other names")
            for name, factor in grammar.factors.items()
        }
        self.pairs = {
            name: self._pairs(partial(self._redrawn, factor), factor)
            for name, factor in grammar.factors.items()
            if factor.kind == "meaning"
        }
        """By factor, rows [pair, 2] that differ in that factor alone."""
        if isinstance(grammar, Events):
            self.pools["active"] = self._two_people("active", sentences)
            self.pools["passive"] = self._two_people("passive", tests)
            self.readings["role"] = Reading(grammar.factors["agent"], "active", "passive")
            self.pairs["role"] = self._pairs(_roles_swapped, grammar.factors["agent"])

    def _pairs(self, change: Callable[[Rows], Rows], factor: Factor) -> Rows:
        def some(size: int) -> Rows:
            base = self._grammar.draw(size, self._rng, self.testing_names)
            other = change(base)
            fit = self._grammar.legal(other) & factor.applies(base) & factor.applies(other) & (base != other)
            pairs: Rows = np.stack([base, other], axis=1)[fit]
            return pairs

        return gathered(PAIRS, some)

    def _redrawn(self, factor: Factor, rows: Rows) -> Rows:
        changed, donors = rows.copy(), self._grammar.draw(len(rows), self._rng, self.testing_names)
        for column in factor.columns:
            changed[column] = donors[column]
        return changed

    def _two_people(self, family: str, count: int) -> Rows:
        def some(size: int) -> Rows:
            rows = self._grammar.draw(size, self._rng)
            rows["family"] = list(FAMILIES).index(family)
            return rows[two_people(rows)]

        return gathered(count, some)


def _roles_swapped(rows: Rows) -> Rows:
    swapped, people = rows.copy(), two_people(rows)
    swapped["agent"][people], swapped["patient"][people] = rows["patient"][people], rows["agent"][people]
    return swapped
