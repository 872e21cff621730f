"""A run's summary: the totals of its statistics, and for each trait the test for selection, in words."""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from evo.genealogy import dropping, statistics
from evo.genealogy.dropping import Test
from evo.storage.record import Record

LEVEL = 0.05
"""Of a false verdict on any of a run's traits."""
_FEW_PARENTS = 24
"""With fewer individuals that could be parents, not even a strong effect shows reliably."""


def summary(table: pa.Table, record: Record, rows: pa.Table) -> dict[str, Any]:
    """`rows` are the table's statistics."""
    found = statistics.summary(rows)
    if not len(table):
        return found | {"tested_generations": 0, "stretches": []}
    last, generations = table["generation"][-1].as_py(), table["generation"].to_numpy()
    firsts = sorted({0, *(one.generation for one in record.past if 0 < one.generation < last)})
    tests = dropping.tests(table, record, firsts)
    selects = np.abs(table["fitness"].to_numpy() - 1) > 1e-9

    def judged(first: int, end: int, by_trait: dict[str, Test | None]) -> dict[str, Any]:
        """Of the steps from generation `first` to generation `end`."""
        of = rows["generation"].to_numpy()
        totals = statistics.summary(rows.filter((of > first) & (of <= end))) if len(firsts) > 1 else found
        parents = (generations >= first) & (generations < end)
        situation = _Situation(
            len(by_trait), int(parents.sum()), bool(selects[parents].any()), first < tests.generations
        )
        return {
            name: {
                "p_value": test and test.p_value,
                "verdict": situation.verdict(name, test, totals["traits"].get(name)),
            }
            for name, test in by_trait.items()
        }

    no_totals = dict.fromkeys(found["risk"])
    found["traits"] = {
        n: found["traits"].get(n, no_totals) | one for n, one in judged(0, last, tests.whole).items()
    }
    stretches = zip(firsts, [*firsts[1:], last], tests.by_stretch, strict=True) if len(firsts) > 1 else ()
    return found | {
        "tested_generations": tests.generations,
        "stretches": [{"first": a + 1, "last": b, "traits": judged(a, b, part)} for a, b, part in stretches],
    }


class _Situation:
    def __init__(self, traits: int, parents: int, selects: bool, is_tested: bool) -> None:
        self._traits, self._parents, self._selects, self._is_tested = traits, parents, selects, is_tested

    def verdict(self, name: str, test: Test | None, totals: dict[str, Any] | None) -> str:
        moves = _moves(totals)
        if not self._parents:
            return f"Selection has not yet acted on {name}."
        if not self._selects:
            return f"Selection was off, so {name} changed by no more than drift and mutation.{moves}"
        if not self._is_tested:
            return f"Selection on {name} is not tested this late in a run.{moves}"
        if test is None:
            return f"Selection has had no variation in {name} to act on."
        p, level = f"p = {test.p_value:.2g}", LEVEL / self._traits
        did = f"{'raised' if test.direction > 0 else 'lowered'} {name}"
        if totals is None:
            did = f"favoured {name} = {json.dumps(test.favoured, ensure_ascii=False)}"
        if test.p_value <= level:
            return f"Selection {did}, more than drift and riding along with winners would ({p}).{moves}"
        if test.p_value <= LEVEL:
            doubt = f"among {self._traits} traits chance often does as much"
            return f"Selection may have {did} ({p}), but {doubt}.{moves}"
        if test.least_p > level or self._parents < _FEW_PARENTS:
            return f"The run is too small to tell whether selection acted on {name} ({p}).{moves}"
        return f"Fitness went with {name} no more than drift and riding along explain ({p}).{moves}"


def _moves(totals: dict[str, Any] | None) -> str:
    if totals is None or totals["selection"] is None or totals["transmission"] is None:
        return ""
    parents, mutation = totals["selection"], totals["transmission"]
    parts = f"{parents:+.3g} by the choice of parents, {mutation:+.3g} by mutation"
    return f" Its mean moved by {parents + mutation:+.3g}: {parts}."
