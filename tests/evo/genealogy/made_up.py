"""Run folders with made-up individuals, written through the real storage, and of any size."""

import numpy as np
import pyarrow as pa

from evo.config import Config
from evo.storage import individuals
from evo.storage.drafts import new_run
from evo.storage.record import Record
from evo.storage.redis.connection import connect
from evo.storage.redis.copy import RedisCopy
from evo.storage.run import StoredRun

ALPHA = {"alpha": {"low": 0.0, "high": 1.0}}


def table(config, sizes, seed=0, strength=3.0, broken=0.0, metrics=("loss",)):
    """A Wright-Fisher population in which the first trait lowers the risk. A share of risks is `broken`."""
    rng = np.random.default_rng(seed)
    starts, total = np.cumsum([0, *sizes]), sum(sizes)
    parents, risks, fitness = np.full(total, -1), np.empty(total), np.empty(total)
    genes, skill = rng.random((total, len(config.traits) + 1)), rng.normal(0, 0.05, total)
    faults = np.where(rng.random(total) < broken, rng.choice([np.nan, np.inf, -np.inf], total), 0)
    faults[starts[:-1]] = 0
    for generation, size in enumerate(sizes):
        now = slice(starts[generation], starts[generation + 1])
        if generation:
            odds = fitness[starts[generation - 1] : now.start].cumsum()
            parents[now] = starts[generation - 1] + odds.searchsorted(odds[-1] * rng.random(size), "right")
            genes[now] = (genes[parents[now]] + 0.2 * (genes[now] - 0.5)).clip(0, 1)
            skill[now] += 0.9 * skill[parents[now]]
        risks[now] = 2 + (1 + generation) ** -0.5 - 0.3 * genes[now, 0] + skill[now] + faults[now]
        weights = np.exp(-strength * np.nan_to_num(risks[now], nan=9, posinf=9, neginf=9)) * (
            faults[now] == 0
        )
        fitness[now] = weights / weights.mean()
    generations = np.repeat(np.arange(len(sizes)), sizes)
    columns = {
        "id": np.arange(total),
        "generation": generations,
        "slot": np.arange(total) - starts[generations],
        "parent_id": pa.array(parents, mask=parents < 0),
        "risk": risks,
        "fitness": fitness,
        "weights_sha256": np.frombuffer(rng.bytes(32 * total).hex().encode(), "S64"),
    }
    for index, (name, trait) in enumerate(config.traits.items()):
        gene = genes[:, index]
        if trait.choices:
            values = np.array(trait.choices)[(0.999 * gene * len(trait.choices)).astype(int)]
        elif trait.kind == "log":
            values = trait.low * (trait.high / trait.low) ** gene
        else:
            values = (trait.low + gene * (trait.high - trait.low)).astype(trait.type)
        columns[f"trait_{name}"] = values
    for index, name in enumerate(metrics):
        columns[f"metric_{name}"] = risks + index * (0.02 + rng.normal(0, 0.002, total))
    columns |= {name: rng.random(total) for name in individuals.TIMES}
    schema = individuals.schema(config, metrics)
    return pa.table(
        [pa.array(columns.get(f.name, [None] * total)).cast(f.type) for f in schema], schema=schema
    )


def with_risks(rows, by_id):
    risks = rows["risk"].to_numpy().copy()
    risks[list(by_id)] = list(by_id.values())
    return rows.set_column(rows.column_names.index("risk"), "risk", pa.array(risks))


def write(path, config, rows):
    with new_run(path, Record(config=config)) as draft:
        generations = rows["generation"].to_numpy()
        for first in range(0, generations.max(initial=-1) + 1, individuals.BLOCK):
            start, end = generations.searchsorted([first, first + individuals.BLOCK])
            (draft.path / individuals.block_name(first)).write_bytes(
                individuals.encoded(rows.slice(start, end - start))
            )
    return path


def configured(sizes, **settings):
    fields = {"generations": len(sizes) - 1, "population": {"size": int(sizes[-1])}, "traits": ALPHA}
    return Config.model_validate(fields | settings)


def run(path, sizes, settings=None, **how):
    config = configured(sizes, **settings or {})
    return write(path, config, table(config, sizes, **how))


def publish(path, url):
    with connect(url) as client:
        RedisCopy(client, StoredRun(path)).update(epoch=0)
    return path
