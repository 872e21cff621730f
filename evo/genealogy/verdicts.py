"""A run's summary: its statistics' totals, and what selection did to the risk and each trait, in words."""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from evo.genealogy import gene_drops, statistics
from evo.genealogy.gene_drops import Test
from evo.population.selection import Goal
from evo.storage.record import Record

LEVEL = 0.05
"""Of a false verdict on any of a run's traits."""
_FEW_PARENTS = 24
"""With fewer individuals that could be parents, not even a strong effect shows reliably."""

Totals = dict[str, Any]
_MOST_ERAS = 8
"""More are judged together: each would be too short to tell, and some would pass by chance."""


def summary(table: pa.Table, record: Record, rows: pa.Table) -> dict[str, Any]:
    """`rows` are the table's statistics."""
    goal = record.config.selection.goal
    found: dict[str, Any] = statistics.summary(rows) | {
        "goal": asdict(goal),
        "individuals": len(table),
        "diverged": int(np.isnan(statistics.floats(table, "risk")).sum()),
    }
    if not len(table):
        return found | {"tested_generations": 0, "evaluation_shifts": 0, "stretches": []}
    last, generations = table["generation"][-1].as_py(), table["generation"].to_numpy()
    turns = {0, *(one.generation for one in record.past if 0 < one.generation < last)}
    with_eras = turns | {start - 1 for start in record.era_starts(last)}
    firsts = sorted(with_eras if len(with_eras - turns) <= _MOST_ERAS else turns)
    tests = gene_drops.tests(table, record, firsts)
    selects = np.abs(table["fitness"].to_numpy() - 1) > gene_drops.ROUNDING
    log_rows = statistics.of_logarithms(table, record)

    def judged(first: int, end: int, by_trait: dict[str, Test | None]) -> dict[str, Any]:
        """Of the steps from generation `first` to generation `end`."""
        totals, log_totals = (_totals_between(part, first, end) for part in (rows, log_rows))
        parents = (generations >= first) & (generations < end)
        is_off = all(record.settings_at(g + 1).config.selection.is_off for g in with_eras if first <= g < end)
        stretch = _Stretch(
            len(by_trait), int(parents.sum()), is_off, bool(selects[parents].any()), first < tests.generations
        )
        traits = {}
        for name, test in by_trait.items():
            is_choice = name not in totals["traits"] or record.config.traits[name].type is bool
            moves = _factors(log_totals["traits"].get(name)) or _moves(totals["traits"].get(name), is_choice)
            verdict = stretch.trait_verdict(name, test, is_choice, moves)
            traits[name] = {"p_value": test and test.p_value, "verdict": verdict}
        return {"risk": {"verdict": stretch.risk_verdict(goal, totals["risk"])}, "traits": traits}

    whole, no_totals = judged(0, last, tests.whole), dict.fromkeys(found["risk"])
    stretches = zip(firsts, [*firsts[1:], last], tests.by_stretch, strict=True) if len(firsts) > 1 else ()
    return found | {
        "risk": found["risk"] | whole["risk"],
        "traits": {name: found["traits"].get(name, no_totals) | one for name, one in whole["traits"].items()},
        "tested_generations": tests.generations,
        "evaluation_shifts": sum(record.shifts_evaluation(g + 1) for g in with_eras if g < last),
        "stretches": [{"first": a + 1, "last": b} | judged(a, b, part) for a, b, part in stretches],
    }


def _totals_between(rows: pa.Table, first: int, end: int) -> Totals:
    generations = rows["generation"].to_numpy()
    return statistics.summary(rows.filter(pa.array((generations > first) & (generations <= end), pa.bool_())))


@dataclass(frozen=True)
class _Stretch:
    traits: int
    parents: int
    is_off: bool
    """By the settings. Even then, a model that has diverged has no children."""
    selects: bool
    """Whether fitness varied."""
    is_tested: bool

    def risk_verdict(self, goal: Goal, totals: Totals) -> str:
        what = f"the {goal.name}"
        if not self.parents:
            return f"Selection has not yet acted on {what}."
        if self.is_off:
            return f"Selection was off, so what the choice of parents did to {what} is drift."
        if not (self.selects and totals["price"]):
            return f"Selection has had no differences in {what} to act on."
        change, reach = goal.sign * totals["price"], statistics.Z_95 * totals["drift_sd"]
        did = (
            f"Selection {'raised' if change > 0 else 'lowered'} {what} by {abs(change):.3g} (the Price term)"
        )
        if abs(change) > reach:
            return f"{did}, beyond the ±{reach:.3g} that the luck of the draw gives (95%)."
        return f"{did}, which is within the ±{reach:.3g} that the luck of the draw gives (95%): it was weak."

    def trait_verdict(self, name: str, test: Test | None, is_choice: bool, moves: str) -> str:
        if not self.parents:
            return f"Selection has not yet acted on {name}."
        if not self.selects:
            why = "Selection was off" if self.is_off else "All were equally fit"
            return f"{why}, so {name} changed by no more than drift and mutation.{moves}"
        if not self.is_tested:
            return f"Selection on {name} is not tested this late in a run.{moves}"
        if test is None:
            return f"Selection has had no variation in {name} to act on."
        p, level = f"p = {test.p_value:.2g}", LEVEL / self.traits
        did = f"{'raised' if test.direction > 0 else 'lowered'} {name}"
        if is_choice:
            did = f"favoured {name} = {json.dumps(test.favoured, ensure_ascii=False)}"
        if self.is_off and test.p_value <= level:
            return f"Selection was off, but the loss of diverged models {did} ({p}).{moves}"
        if self.is_off:
            return f"Selection was off, so {name} changed by no more than drift and mutation ({p}).{moves}"
        if test.p_value <= level:
            return f"Selection {did}, more than drift and riding along with winners would ({p}).{moves}"
        if test.p_value <= LEVEL:
            doubt = f"among {self.traits} traits chance often does as much"
            return f"Selection may have {did} ({p}), but {doubt}.{moves}"
        if test.least_p > level or self.parents < _FEW_PARENTS:
            return f"The run is too small to tell whether selection acted on {name} ({p}).{moves}"
        return f"Fitness went with {name} no more than drift and riding along explain ({p}).{moves}"


def _moves(totals: Totals | None, is_share: bool) -> str:
    if totals is None or totals["selection"] is None or totals["transmission"] is None:
        return ""
    parents, mutation = totals["selection"], totals["transmission"]
    parts = f"{parents:+.3g} by the choice of parents, {mutation:+.3g} by mutation"
    return f" {'The share of true' if is_share else 'Its mean'} moved by {parents + mutation:+.3g}: {parts}."


def _factors(totals: Totals | None) -> str:
    """From the totals of a trait's logarithm."""
    if totals is None or totals["selection"] is None or totals["transmission"] is None:
        return ""
    parents, mutation = math.exp(totals["selection"]), math.exp(totals["transmission"])
    parts = f"×{parents:.3g} by the choice of parents, ×{mutation:.3g} by mutation"
    return f" Its geometric mean changed ×{parents * mutation:.3g}: {parts}."
