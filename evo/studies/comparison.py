"""Conditions side by side. The run is the unit: individuals of one run are kin, not replicates."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evo.config import Config
from evo.genealogy import gene_drops, statistics
from evo.locations import Located
from evo.storage import individuals
from evo.storage.run import StoredRun
from evo.studies.conditions import Condition, conditions
from evo.studies.intervals import combined_p, estimate


def compare(runs: Located | Iterable[Located]) -> list[dict[str, Any]]:
    """For each condition among these runs or studies: means over its seeds, with 95% intervals.

    docs/studies.md has the fields.
    """
    found = conditions([runs] if isinstance(runs, Located) else runs)
    curves = {c.label: {seed: _Curves(run) for seed, run in c.runs.items()} for c in found}
    summaries = []
    for condition in found:
        control = next((other.label for other in found if other.controls(condition)), None)
        baseline = next((other.label for other in found if other.is_baseline_of(condition)), None)
        own = curves[condition.label]
        reached = min(run.generation for run in own.values())
        names = [
            name for name in next(iter(own.values())).means if all(name in c.means for c in own.values())
        ]
        summaries.append(
            {
                "label": condition.label,
                "neutral": condition.neutral,
                "control": control,
                "baseline": baseline,
                "selected_on": _selected_on(condition),
                "goal": asdict(condition.config.selection.goal),
                "runs": [str(run.path) for run in condition.runs.values()],
                "seeds": list(own),
                "generation": reached,
                "generations": condition.generations,
                "individuals": sum(run.count(reached) for run in own.values()),
                "diverged": sum(run.diverged(reached) for run in own.values()),
                "p_values": {
                    name: combined_p([run.p_values[name] for run in own.values()])
                    for name in condition.config.traits
                },
                "quantities": {
                    name: _quantity(name, own, curves[control] if control else {}, reached)
                    | _best(name, own, curves[baseline] if baseline else {})
                    for name in names
                },
                "sweep": _sweep(condition, [run.founders for run in own.values()], names),
            }
        )
    return summaries


class _Curves:
    """One run's population means, and its Price terms, by generation."""

    def __init__(self, run: StoredRun) -> None:
        table = individuals.joined(individuals.blocks(run))
        tests = gene_drops.tests(table, run.record, [0]).whole
        self.p_values = {name: test.p_value if test else None for name, test in tests.items()}
        table = _with_shares(table, run.config)
        generations = table["generation"].to_numpy()
        self.generation = int(generations[-1])
        self._table, self._record = table, run.record
        self.founders = table.slice(0, generations.searchsorted(1))
        metrics = [name for name in table.column_names if name.startswith("metric_")]
        self.means = {
            name: statistics.group_means(statistics.floats(table, name), generations)
            for name in ("risk", *statistics.numeric_traits(table), *metrics)
        }
        steps = statistics.by_quantity(statistics.per_generation(table, run.record))
        # Where everybody is equally fit, the term is rounding error.
        fitness = table["fitness"].to_numpy()
        selects = np.append(
            False, np.bincount(generations, np.abs(fitness - 1) > gene_drops.ROUNDING)[:-1] > 0
        )
        self.price = {
            name: np.where(selects, statistics.floats(rows, "price"), 0) for name, rows in steps.items()
        }

    def count(self, generation: int) -> int:
        """Of the individuals up to a generation."""
        return int(self._table["generation"].to_numpy().searchsorted(generation + 1))

    def diverged(self, generation: int) -> int:
        return int(np.isnan(statistics.floats(self._table, "risk")[: self.count(generation)]).sum())

    def best(self, name: str, generation: int) -> float:
        """A quantity of the best individual up to a generation."""
        row = individuals.best_row(self._table.slice(0, self.count(generation)), self._record)
        assert row is not None  # No generation is committed without a finite risk.
        return float(row[name])


def _with_shares(table: pa.Table, config: Config) -> pa.Table:
    """With a column `trait_NAME=VALUE` of 1 and 0 for each value of a trait that is no number."""
    for name, trait in config.traits.items():
        if trait.type not in (int, float):
            for cell in map(trait.to_cell, trait.choices or ()):
                label = str(cell).lower() if isinstance(cell, bool) else cell
                table = table.append_column(f"trait_{name}={label}", pc.equal(table[f"trait_{name}"], cell))
    return table


def _selected_on(condition: Condition) -> str:
    """The quantity in which best models are compared: the selected metric with its own sign, or the risk."""
    risk = condition.config.selection.risk
    return f"metric_{risk}" if isinstance(risk, str) else "risk"


def _best(name: str, own: dict[int, _Curves], baseline: dict[int, _Curves]) -> dict[str, Any]:
    """Each run's best individual, and its lead over the best that its seed's baseline found in as long."""
    pairs = [
        (run.best(name, run.generation), baseline[seed].best(name, run.generation))
        for seed, run in own.items()
        if seed in baseline and baseline[seed].generation >= run.generation and name in baseline[seed].means
    ]
    return {
        "best": estimate(run.best(name, run.generation) for run in own.values()),
        "baseline_best": estimate(theirs for _, theirs in pairs) if pairs else None,
        "above_baseline": estimate(ours - theirs for ours, theirs in pairs) if pairs else None,
    }


def _quantity(
    name: str, own: dict[int, _Curves], control: dict[int, _Curves], reached: int
) -> dict[str, Any]:
    means = np.array([run.means[name][: reached + 1] for run in own.values()])
    curve = [estimate(generation) for generation in means.T]
    prices = [run.price[name][1 : reached + 1] for run in own.values() if name in run.price]
    # A run and the control of its seed have the same founders, so their difference varies less than either.
    differences = [
        run.means[name][reached] - control[seed].means[name][reached]
        for seed, run in own.items()
        if seed in control and control[seed].generation >= reached and name in control[seed].means
    ]
    return {
        "first": curve[0],
        "last": curve[-1],
        "price": estimate(np.mean(prices, axis=1)) if prices and reached else None,
        "above_control": estimate(differences) if differences else None,
        "curve": curve,
    }


def _sweep(condition: Condition, founders: list[pa.Table], names: list[str]) -> dict[str, Any] | None:
    """The founders by the value of their trait, if there are only founders and one trait is on a grid."""
    config = condition.config
    swept = [name for name, trait in config.traits.items() if trait.grid]
    if condition.generations or len(swept) != 1:
        return None
    column = f"trait_{swept[0]}"
    held = founders[0][column].to_pylist()  # A grid gives every seed the same.
    values = list(dict.fromkeys(held))
    groups = np.array([values.index(value) for value in held])
    quantities = {}
    for name in (name for name in names if name != column and not name.startswith(f"{column}=")):
        means = np.array(
            [statistics.group_means(statistics.floats(table, name), groups) for table in founders]
        )
        quantities[name] = [estimate(at_value) for at_value in means.T]
    diverged = sum(np.bincount(groups, np.isnan(statistics.floats(table, "risk"))) for table in founders)
    return {
        "trait": swept[0],
        "log": config.traits[swept[0]].kind == "log",
        "values": values,
        "diverged": np.asarray(diverged, int).tolist(),
        "quantities": quantities,
    }
