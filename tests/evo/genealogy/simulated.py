"""Tables of populations that the real plan breeds, with a risk that needs no training."""

import numpy as np
import pyarrow as pa

from evo.config import Config
from evo.population import selection
from evo.population.plan import Breeding, Candidates, plan_generation
from evo.storage.record import Record


def evolved(seed, traits, chosen, effect=lambda values: 0, size=16, generations=20):
    """The table and its record. The risk is a random walk down each line, plus the traits' effect."""
    fields = {"seed": seed, "population": {"size": size}, "traits": traits, "selection": chosen}
    record = Record(config=Config.model_validate(fields), versions={})
    config, rng = record.config, np.random.default_rng(seed)
    breeding = Breeding(seed, size, config.traits, config.selection)
    rows, last, skill = [], None, np.zeros(size)
    for generation in range(generations + 1):
        plan = plan_generation(breeding, generation, last)
        skill = skill[[one.parent_slot or 0 for one in plan]] + rng.normal(size=size) * [
            one.role != "elite" for one in plan
        ]
        risks = skill + [effect(one.traits) for one in plan]
        last, fitness = (
            Candidates(risks, [one.traits for one in plan]),
            selection.fitness(config.selection, risks, size),
        )
        for slot, one in enumerate(plan):
            parent = one.parent_slot + (generation - 1) * size if generation else None
            row = {
                "generation": generation,
                "parent_id": parent,
                "risk": risks[slot],
                "fitness": fitness[slot],
            }
            rows.append(
                row | {f"trait_{name}": config.traits[name].to_cell(v) for name, v in one.traits.items()}
            )
    return pa.Table.from_pylist(rows), record
