"""Runs whose story is easy to tell wrongly."""

import math

import pyarrow as pa

import ecology
import evo
from tests import own, support
from tests.evo.genealogy import made_up
from tests.evo.runs.combinations import MEMBERS, METHOD

CHOICES = {
    "kind": {"kind": "choice", "choices": ["plain", "fancy"]},
    "flag": {"kind": "choice", "choices": [True, False]},
    "lr": {"kind": "log", "low": 1e-5, "high": 1e-1},
}
WORLDS = [f"language-{number}" for number in range(28)]


def evolved(path, **overrides):
    evo.evolve(run := evo.create(support.tiny(**{"task.by_hand": True} | overrides), path))
    return run


def neutral(folder):
    return evolved(folder / "neutral", **{"selection.strength": 0, "seed": 1, "population.size": 8})


def forked(folder):
    original = evolved(
        folder / "original", generations=10, **{"selection.strength": 20, "population.size": 12}
    )
    evo.evolve(
        run := evo.fork(original, 10, folder / "forked", overrides={"selection.strength": 0}), generations=20
    )
    return run


def diverged(folder):
    """24 of 156."""
    config = made_up.configured([12] * 13)
    tables = (made_up.table(config, [12] * 13, seed, broken=0.17) for seed in range(1000))
    table = next(t for t in tables if sum(not math.isfinite(risk) for risk in t["risk"].to_pylist()) == 24)
    return made_up.write(folder / "diverged", config, table)


def choices(folder):
    return made_up.run(folder / "choices", [24] * 15, {"traits": CHOICES}, strength=10)


def maximised(folder):
    return evolved(folder / "maximised", **{"selection.maximize": True})


def plain(folder):
    """No traits, an elite, and one line."""
    return made_up.run(folder / "plain", [1] * 4, {"traits": {}, "selection": {"elites": 1}})


def many_worlds(folder):
    config = made_up.configured([4] * 3, traits={}, ecology={"measure": True, "tau": 0.5})
    table = made_up.table(config, [4] * 3)
    for column, values in (("partition", partitions() * 6), ("distances", [[0.7] * 378] * 12)):
        field = table.schema.field(column)
        table = table.set_column(table.column_names.index(column), field, pa.array(values, field.type))
    run = made_up.write(folder / "worlds", config, table)
    worlds = ecology.Ecology(worlds=WORLDS, contexts=["c"], tokens=["a"], probs=[[[1]]] * 28)
    ecology.save(worlds, run / "ecology.json")
    return run


def partitions():
    """They differ in the middle alone."""
    return [ecology.format_partition([WORLDS[:cut], WORLDS[cut:]]) for cut in (13, 15)]


def bred(folder):
    """Donors, two islands and two objectives."""
    settings = {
        "generations": 8,
        "population": {"size": 10, "islands": 2, "migration": {"every": 3}},
        "reproduction": {"parents": 2, "rate": 0.5},
        "selection": {"scheme": "pareto", "objectives": {"loss": "min", "size": "max"}, "elites": 1},
    }
    return own.evolved(folder, MEMBERS, METHOD, **settings)
