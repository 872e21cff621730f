"""The average that suits a trait: shares for a choice, a geometric mean for a log trait, or else a mean."""

import json
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evo.population.traits import Trait

Scale = Literal["choice", "log", "linear"]
_FORMER_CHOICES = 32
"""A choice among numbers that has had more other values than this was once a range."""


def finite_risks(generation: pa.Table) -> np.ndarray:
    risks: np.ndarray = generation["risk"].to_numpy()
    return np.extract(np.isfinite(risks), risks)


def scale(table: pa.Table, name: str, trait: Trait) -> Scale:
    """Return a trait's scale in these rows. One that was of another kind before may not fit its own."""
    column = table[f"trait_{name}"]
    if trait.choices and trait.type in (int, float):
        most = len(trait.choices) + _FORMER_CHOICES
        return "choice" if pc.count_distinct(column).as_py() <= most else "linear"
    if trait.choices:
        return "choice"
    return "log" if trait.kind == "log" and pc.min(column).as_py() > 0 else "linear"


def label(cell: object) -> str:
    """Return a choice as people are shown it."""
    return cell if isinstance(cell, str) else json.dumps(cell)


def average(generation: pa.Table, name: str, trait: Trait) -> tuple[str, str]:
    """Return the kind of a trait's average, and its value. A choice's is the commonest, with its share."""
    column = generation[f"trait_{name}"]
    match scale(generation, name, trait):
        case "choice":
            commonest = max(pc.value_counts(column).to_pylist(), key=lambda one: one["counts"])
            text = label(commonest["values"])
            shown = text if text.isprintable() else json.dumps(text)
            return "commonest", f"{shown} ({commonest['counts'] / len(column):.0%})"
        case "log":
            return "geometric mean", f"{np.exp(np.log(column.to_numpy()).mean()):.3g}"
        case "linear":
            return "mean", f"{column.to_numpy().mean():.3g}"
