"""What selection did in each generation, derived from the table of individuals.

A generation's row describes the step that made it from the one before, so it never changes afterwards.
"""

import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from evo.storage.individuals import parent_ids
from evo.storage.record import Record

Floats = NDArray[np.float64]
Z_95 = 1.959963984540054

_STEP = ("change", "price", "selection", "sd", "z", "drift_sd", "transmission", "development", "mutation")
SCHEMA = pa.schema(
    [
        ("generation", pa.int64()),
        ("quantity", pa.string()),
        *((name, pa.float64()) for name in ("mean", *_STEP, "effective_size")),
        ("independent", pa.bool_()),
    ]
)
_BEFORE_MUTATION = "metric_risk_before_mutation"


def numeric_traits(table: pa.Table) -> list[str]:
    """Their columns. True and false count as 1 and 0."""
    return [f.name for f in table.schema if f.name.startswith("trait_") and not pa.types.is_string(f.type)]


def floats(table: pa.Table, column: str) -> Floats:
    """A numeric column, with NaN for whatever is missing or not finite."""
    values = np.asarray(table[column].to_numpy(), dtype=np.float64)
    return np.where(np.isfinite(values), values, np.nan)


def group_means(values: Floats, groups: np.ndarray) -> Floats:
    """Over those in each group who have a value."""
    known = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        return np.bincount(groups, np.where(known, values, 0)) / np.bincount(groups, known)


class _Generations:
    """Arithmetic on all generations at once. Arguments are by individual, results by generation."""

    def __init__(self, table: pa.Table) -> None:
        self.of = table["generation"].to_numpy()
        self.starts = np.flatnonzero(np.diff(self.of, prepend=-1))
        self.sizes = np.diff(self.starts, append=len(table))
        self.parents = parent_ids(table)
        self.chances = table["fitness"].to_numpy() / self.sizes[self.of]
        fittest = np.flatnonzero(self.chances == np.maximum.reduceat(self.chances, self.starts)[self.of])
        self.fittest = fittest[fittest.searchsorted(self.starts)]
        homes = table["island"].to_numpy() if "island" in table.column_names else np.zeros(len(table), int)
        self.islands = np.cumsum(np.diff(self.of * (homes.max() + 1) + homes, prepend=-1) > 0) - 1
        """By individual, a number for its generation's island."""

    def sum(self, values: Floats) -> Floats:
        sums: Floats = np.add.reduceat(np.where(np.isnan(values), 0, values), self.starts)
        return sums

    def mean(self, values: Floats) -> Floats:
        """Over those who have a value."""
        return self.sum(values) / self.sum(1.0 - np.isnan(values))

    def within_islands(self, values: Floats, chances: Floats) -> Floats:
        """The variance of a draw by these chances, where each island's number of draws is fixed."""
        chances = np.where(np.isnan(values), 0, chances)
        # Measured from one of the island's own, equal values have a variance of exactly 0.
        anchors = np.zeros(self.islands[-1] + 1)
        anchors[self.islands[chances > 0]] = values[chances > 0]
        offsets = np.where(chances > 0, values - anchors[self.islands], 0)
        totals = np.bincount(self.islands, chances)
        means = np.bincount(self.islands, chances * offsets) / np.where(totals > 0, totals, 1)
        return self.sum(chances * (offsets - means[self.islands]) ** 2) / self.sum(chances)

    def steps(self, values: Floats, before_mutation: Floats) -> dict[str, Floats]:
        """The columns of `_STEP`, for generation 1 and later."""
        # Measured from a member of the generation, equal values have a variance of exactly 0.
        reference = values[self.fittest]
        offsets = values - reference[self.of]
        plain, expected = self.mean(offsets), self.sum(self.chances * offsets)
        drawn, children = self.mean(offsets[self.parents])[1:], self.sizes[1:]
        sd = np.sqrt(self.within_islands(offsets, self.chances)[:-1] / children)
        inherited, developed, final = (
            self.mean(v)[1:] for v in (values[self.parents], before_mutation, values)
        )
        return {
            "change": np.diff(reference) + np.diff(plain),
            "price": (expected - plain)[:-1],
            "selection": drawn - plain[:-1],
            "sd": sd,
            "z": np.where(sd > 0, (drawn - expected[:-1]) / sd, np.nan),
            "drift_sd": np.sqrt(self.within_islands(offsets, np.ones(len(offsets)))[:-1] / children),
            "transmission": final - inherited,
            "development": developed - inherited,
            "mutation": final - developed,
        }


def per_generation(table: pa.Table, record: Record) -> pa.Table:
    if not len(table):
        return SCHEMA.empty_table()
    generations = _Generations(table)
    count = len(generations.starts)
    independent = np.array(
        [record.settings_at(g).config.selection.independent for g in range(1, count)], bool
    )
    turns = {*record.era_starts(count - 1), *(one.generation + 1 for one in record.past if one.config.eras)}
    # The steps across which an era has changed what the risk means.
    shifts = [g - 1 for g in turns if 0 < g < count and record.shifts_evaluation(g)]
    parts = []
    with np.errstate(all="ignore"):  # What is undefined or overflows becomes null.
        effective_size = 1 / generations.sum(generations.chances**2)[:-1]
        for quantity in ("risk", *numeric_traits(table)):
            values = floats(table, quantity)
            if quantity != "risk":
                before = values[generations.parents]  # Training does not change a trait.
            elif _BEFORE_MUTATION in table.column_names:
                before = floats(table, _BEFORE_MUTATION)
            else:
                before = np.full(len(table), np.nan)
            steps = generations.steps(values, before) | {"effective_size": effective_size}
            steps |= {name: np.where(independent, steps[name], np.nan) for name in ("sd", "z")}
            for name in ("change", "transmission", "development") if quantity == "risk" else ():
                steps[name][shifts] = np.nan
            columns = {name: np.append(np.nan, column) for name, column in steps.items()}
            columns["mean"] = generations.mean(values)
            fields = {name: pa.array(column, mask=~np.isfinite(column)) for name, column in columns.items()}
            fields |= {"generation": np.arange(count), "quantity": [quantity] * count}
            parts.append(pa.table(fields | {"independent": [None, *independent.tolist()]}, SCHEMA))
    return pa.concat_tables(parts).sort_by("generation")


def signed(rows: pa.Table, sign: int) -> pa.Table:
    """The statistics that the quantity times this sign has."""
    for name in {"mean", *_STEP} - {"sd", "drift_sd"}:
        rows = rows.set_column(rows.column_names.index(name), name, pc.add(pc.multiply(rows[name], sign), 0))
    return rows


def of_logarithms(table: pa.Table, record: Record) -> pa.Table:
    """As `per_generation`, with the log traits alone, on their own scale."""
    columns = [f"trait_{name}" for name, trait in record.config.traits.items() if trait.kind == "log"]
    logged = table.select(["generation", "parent_id", "fitness", "risk"]).slice(0, None if columns else 0)
    with np.errstate(all="ignore"):
        for column in columns:
            logged = logged.append_column(column, pa.array(np.log(floats(table, column))))
    return per_generation(logged, record)


def by_quantity(statistics: pa.Table) -> dict[str, pa.Table]:
    names = pc.unique(statistics["quantity"]).to_pylist()
    return {name: statistics.filter(pc.equal(statistics["quantity"], name)) for name in names}


def summary(statistics: pa.Table) -> dict[str, Any]:
    """The totals. `verdicts.summary` adds the tests."""
    quantities = by_quantity(statistics)
    risk = quantities.pop("risk", statistics)
    sizes = floats(risk, "effective_size")[1:]
    traits = {name.removeprefix("trait_"): _totals(rows) for name, rows in quantities.items()}
    return {
        "generations": len(sizes),
        "independent": False not in risk["independent"].to_pylist(),
        "effective_size": float(1 / np.mean(1 / sizes)) if len(sizes) else None,
        "risk": _totals(risk),
        "traits": traits,
    }


def _totals(rows: pa.Table) -> dict[str, Any]:
    means = rows["mean"].to_pylist() or [None]
    sums = {
        name: pc.sum(rows[name]).as_py()
        for name in ("price", "selection", "transmission", "development", "mutation")
    }
    z = rows["z"].drop_null().to_numpy()
    drift_sd = math.hypot(*rows["drift_sd"].drop_null().to_pylist())
    return {
        "first": means[0],
        "last": means[-1],
        **sums,
        "draws": len(z),
        "rms_z": math.hypot(*z) / math.sqrt(len(z)) if len(z) else None,
        "coverage": float(np.mean(np.abs(z) <= Z_95)) if len(z) else None,
        "drift_sd": drift_sd,
        "drift_z": sums["selection"] / drift_sd if drift_sd else None,
    }
