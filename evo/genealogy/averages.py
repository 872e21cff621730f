"""A generation in a few words."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evo.population.traits import Trait


def finite_risks(generation: pa.Table) -> np.ndarray:
    risks: np.ndarray = generation["risk"].to_numpy()
    return np.extract(np.isfinite(risks), risks)


def average(generation: pa.Table, name: str, trait: Trait) -> tuple[str, str]:
    """The kind of average that suits a trait, and its value. A choice's is the commonest, with its share."""
    column = generation[f"trait_{name}"]
    if trait.choices:
        commonest = max(pc.value_counts(column).to_pylist(), key=lambda one: one["counts"])
        value = commonest["values"]
        shown = value if isinstance(value, str) and value.isprintable() else json.dumps(value)
        return "commonest", f"{shown} ({commonest['counts'] / len(column):.0%})"
    values = column.to_numpy()
    if trait.kind == "log" and (values > 0).all():
        return "geometric mean", f"{np.exp(np.log(values).mean()):.3g}"
    return "mean", f"{values.mean():.3g}"
