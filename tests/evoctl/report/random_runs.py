"""Seeded combinations of features, bred by the real plan, with metrics that need no training."""

import random
from contextlib import suppress

import numpy as np
import pyarrow as pa

from ecology import InputError
from evo.config import Config
from evo.genealogy.snapshot import Snapshot
from evo.population import eras, islands, plan
from evo.runs.definition import overridden
from evo.settings import validated
from evo.storage import individuals
from evo.storage.record import Change, Record

TRAITS = {
    "x": {"low": 0.0, "high": 1.0},
    "lr": {"kind": "log", "low": 1e-4, "high": 1.0},
    "w": {"kind": "choice", "choices": [8, 16, 32, 512]},
    "kind": {"kind": "choice", "choices": ["plain", "fancy"]},
}
SHIFTS = [
    {"start": start, "every": 4, "set": {"task.evaluation_weights": {world: 1}}}
    for start, world in ((0, "north"), (2, "south"))
]
FEATURES = {
    "generations": [0, 1, 5, 7, 7, 9],
    "population.size": [6, 9, 12],
    "population.islands": [1, 1, 2, 3],
    "population.migration.every": [0, 2],
    "reproduction.parents": [1, 1, 2],
    "selection.scheme": ["wright-fisher", "rank", "truncation", "pareto", "pareto", "none"],
    "selection.strength": [0, 3, "auto", "auto"],
    "selection.maximize": [False, False, True],
    "selection.objectives": [
        {},
        {"loss": "min", "size": "max"},
        {"size": "min", "loss": "min", "age": "max"},
    ],
    "selection.elites": [0, 0, 1],
    "evaluation.resample": [False, False, False, True],
    "evaluation.opponents": [0, 0, 0, 2],
    "evaluation.before_mutation": [False, True],
    "eras": [[], [], SHIFTS, [{"start": 3, "set": {"selection.elites": 0}}, {"start": 50, "set": {}}]],
}
STRATEGY = {"selection.scheme": "es", "selection.strength": "auto", "development.steps": 0}
STRATEGY |= {"selection.elites": 0, "mutation.weight_sigma": 0.1}
ALONE = {"population.islands": 1, "reproduction.parents": 1, "evaluation.before_mutation": False}
"""What a strategy needs of the rest."""
RESUMES = [
    STRATEGY,
    None,
    {"population.migration.every": 0},
    {"selection.scheme": "wright-fisher", "selection.strength": 0, "selection.elites": 0},
    {"selection.scheme": "none", "selection.elites": 0, "population.size": 6},
    {"population.size": 15, "selection.elites": 1},
]


def drawn(seed):
    """Return a snapshot of a run, and the ids of those in it that were elites."""
    choose = random.Random(seed).choice
    while True:
        with suppress(InputError):  # Some features refuse each other.
            features, change = {key: choose(values) for key, values in FEATURES.items()}, choose(RESUMES)
            features |= choose([{}, {}, {}, {}, STRATEGY | ALONE]) | (ALONE if change is STRATEGY else {})
            tables = overridden({"seed": seed, "traits": TRAITS}, features)
            first = validated(Config, tables)
            record = Record(config=first, versions={})
            if change and first.generations > 3:
                past = Change(config=first, generation=3)
                record = Record(
                    config=validated(Config, overridden(tables, change)), changes=(past,), versions={}
                )
            for generation in range(first.generations + 2):
                record.settings_at(generation)
            return evolved(record, diverging=choose([0, 0.15]), gain=choose([-0.5, 0.1]))


def evolved(record, diverging=0.0, gain=0.1):
    """A birth lowers the loss by `gain` on average. With a negative one, the founders stay the best."""
    rng, rows, elites, last, adults = np.random.default_rng(record.config.seed), [], set(), None, []
    for generation in range(record.config.generations + 1):
        config, children = record.settings_at(generation).config, []
        homes = islands.of_slots(config.population.size, config.population.islands)
        offset = 5 * ("south" in config.task.get("evaluation_weights", {}))
        for slot, planned in enumerate(plan.plan_generation(config.breeding(), generation, last)):
            parent = adults[planned.parent_slot] if generation else {"id": None, "skill": 3.0}
            row = dict(parent)
            if planned.role == "elite":
                elites.add(len(rows) + slot)
            else:
                row["skill"] += rng.normal(-gain, 0.2) + (np.nan if slot and rng.random() < diverging else 0)
                row |= {
                    "weights_sha256": rng.bytes(8).hex(),
                    "metric_size": rng.random(),
                    "metric_age": slot % 3,
                }
            # Rounding makes ties.
            loss = round(row["skill"] + offset - (planned.traits["w"] == 32) + planned.traits["x"], 1)
            risk = -loss if config.selection.maximize else loss
            row |= {f"trait_{name}": value for name, value in planned.traits.items()}
            row |= {"metric_loss": loss, "risk": risk, "metric_risk_before_mutation": risk - 0.01 * slot}
            row |= {"id": len(rows) + slot, "generation": generation, "slot": slot, "parent_id": parent["id"]}
            row |= {"island": int(homes[slot]), "era": eras.number(config.eras, generation)}
            row["strength"] = planned.strength
            children.append(row | {"donor_ids": [adults[one]["id"] for one in planned.donor_slots]})
        following = record.settings_at(generation + 1).config
        table = pa.Table.from_pylist(children)
        last = plan.Candidates(
            np.where(individuals.members(table, record), np.nan, table["risk"].to_numpy()),
            [{name: row[f"trait_{name}"] for name in config.traits} for row in children],
            individuals.objectives(table, following.selection),
        )
        fitness = plan.fitness(following.breeding(), last)
        adults = [row | {"fitness": own} for row, own in zip(children, fitness, strict=True)]
        rows += adults
    metrics = ["age", "loss", "size", *["risk_before_mutation"] * record.config.evaluation.before_mutation]
    schemas = [individuals.schema(stretch.config, metrics) for stretch in (*record.past, record)]
    return Snapshot(pa.Table.from_pylist(rows, pa.unify_schemas(schemas)), record), elites
