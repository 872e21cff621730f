"""From the last generation's rows to the next generation's births."""

import pyarrow as pa

from evo.config import Config
from evo.engine.births import Birth, Parent
from evo.population.plan import Breeding, Candidates, Planned, plan_generation
from evo.population.selection import Selection
from evo.population.traits import traits_in
from evo.storage.record import GenerationSettings


def births_after(last: pa.Table | None, settings: GenerationSettings, selection: Selection) -> list[Birth]:
    """One for each slot. `last` is None for the founders, and `selection` has its defaults filled in."""
    config = settings.config
    generation = 0 if last is None else last["generation"][0].as_py() + 1
    breeding = Breeding(config.seed, config.population.size, config.traits, selection, settings.rules)
    return _births(config, generation, plan_generation(breeding, generation, _candidates(config, last)), last)


def _candidates(config: Config, last: pa.Table | None) -> Candidates | None:
    if last is None:
        return None
    rows = last.select(["id", *(f"trait_{name}" for name in config.traits)]).to_pylist()
    return Candidates(last["risk"].to_numpy(), [traits_in(row, config.traits) for row in rows])


def _births(config: Config, generation: int, plan: list[Planned], last: pa.Table | None) -> list[Birth]:
    """The plan, with ids and with the checkpoint that each individual starts from."""
    rows = [] if last is None else last.select(["id", "weights_sha256"]).to_pylist()
    first_id = rows[-1]["id"] + 1 if rows else 0
    births = []
    for slot, planned in enumerate(plan):
        parent, parent_id = None, None
        if planned.parent_slot is not None:
            row = rows[planned.parent_slot]
            parent_id = row["id"]
            if config.population.inherit == "weights" or planned.role == "elite":
                parent = Parent(generation - 1, planned.parent_slot, row["weights_sha256"])
        births.append(
            Birth(planned.role, planned.traits, first_id + slot, generation, slot, parent, parent_id)
        )
    return births
