"""From the last generation's rows to the next generation's births."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from evo.config import Config, differences
from evo.engine.births import Birth, Parent, Update
from evo.errors import RunFailed
from evo.population import plan, strategy
from evo.population.plan import Candidates, Planned
from evo.population.selection import Floats, Selection
from evo.population.traits import Traits, Value, traits_in
from evo.randomness import stream
from evo.storage import individuals, scores
from evo.storage.record import GenerationSettings
from evo.storage.run import StoredRun

SCORES = "scores"
"""A column that a generation has from its evaluation until its commit."""
_BOOKKEEPING = ("generations", "stopping.", "checkpoint.", "resources.", "eras")


def births_after(
    run: StoredRun, last: pa.Table | None, settings: GenerationSettings, chosen: Selection
) -> list[Birth]:
    """Return a birth for each slot. `last` is None for the founders. `chosen` has its defaults."""
    config = settings.config
    generation = 0 if last is None else last["generation"][0].as_py() + 1
    breeding = config.breeding(chosen)
    before = None if last is None else candidates(run, config, last)
    planned = plan.plan_generation(breeding, generation, before)
    return _births(run, generation, planned, last, before.traits if before else ())


def recorded_births(run: StoredRun, table: pa.Table, last: pa.Table | None) -> list[Birth]:
    """Return the births that made a generation's rows. This needs no scores, which may be gone."""
    settings = run.record.settings_at(table["generation"][0].as_py())
    config, rows = settings.config, table.to_pylist()
    generation, traits = rows[0]["generation"], [traits_in(row, config.traits) for row in rows]
    if last is None:
        founders = plan.plan_generation(config.breeding(), 0, None)
        return _births(
            run,
            0,
            [Planned(one.role, None, own) for one, own in zip(founders, traits, strict=True)],
            None,
            (),
        )
    first = last["id"][0].as_py()
    roles = plan.roles(config.breeding(), generation, _fertility(run, config, last))
    planned = [
        Planned(role, row["parent_id"] - first, own, tuple(key - first for key in row.get("donor_ids", ())))
        for role, row, own in zip(roles, rows, traits, strict=True)
    ]
    return _births(run, generation, planned, last, _traits(config, last))


def candidates(run: StoredRun, config: Config, last: pa.Table) -> Candidates:
    chosen = config.selection
    is_fertile = _fertility(run, config, last)
    return Candidates(
        np.where(is_fertile, last["risk"].to_numpy(), np.nan),
        _traits(config, last),
        individuals.objectives(last, chosen),
        _scores(run, last, is_fertile) if chosen.sharing else None,
    )


def _fertility(run: StoredRun, config: Config, last: pa.Table) -> np.ndarray:
    is_fertile, is_member = (
        individuals.fertility(last, config.selection),
        individuals.members(last, run.record),
    )
    if is_member.any() and not is_fertile[0]:
        raise RunFailed("the centre's risk is not finite: lower es.step, or mend the organism")
    return np.asarray(is_fertile & ~is_member)


def _update(run: StoredRun, config: Config, last: pa.Table | None) -> Update | None:
    """There is none from another scheme's best, nor where another kind of device has drawn the noise."""
    if last is None or config.selection.scheme != "es" or not individuals.members(last, run.record).any():
        return None
    if (generation := last["generation"][0].as_py()) in run.record.moved_after:
        return None
    coefficients = strategy.coefficients(
        last["risk"].to_numpy(), config.es.step or config.mutation.weight_sigma / 2
    )
    return Update(run.record.settings_at(generation).config.seed, tuple(coefficients.tolist()))


def matches(run: StoredRun, births: Sequence[Birth], sound: Sequence[int]) -> list[Birth]:
    """Return a match for each of these slots, against the next few in a random ring of them."""
    generation = births[0].generation
    config = run.record.settings_at(generation).config
    ring = stream(config.seed, "opponents", generation).permutation(sound).tolist()
    places = {slot: place for place, slot in enumerate(ring)}
    count = min(config.evaluation.opponents, max(len(ring) - 1, 1))

    def source(slot: int) -> Parent:
        return Parent(generation, slot, None, traits=births[slot].traits)

    def match(birth: Birth) -> Birth:
        others = [ring[(places[birth.slot] + step) % len(ring)] for step in range(1, count + 1)]
        return Birth(
            "match", birth.traits, -2 - birth.id, generation, birth.slot, source(birth.slot), birth.id,
            donors={births[slot].id: source(slot) for slot in others},
            before=generation, settled=birth.settled,
        )  # fmt: skip

    return [match(births[slot]) for slot in sound]


def _traits(config: Config, table: pa.Table) -> list[dict[str, Value]]:
    rows = table.select(["id", *(f"trait_{name}" for name in config.traits)]).to_pylist()
    return [traits_in(row, config.traits) for row in rows]


def _scores(run: StoredRun, last: pa.Table, is_fertile: np.ndarray) -> Floats:
    """[slot, case], with 0 for those who cannot be parents."""
    fertile = last.filter(is_fertile)
    own: Any = (
        fertile[SCORES].to_numpy() if SCORES in last.column_names else scores.read(run, fertile.to_pylist())
    )
    found = np.zeros((len(last), len(own[0]) if len(own) else 0))
    for slot, values in zip(np.flatnonzero(is_fertile), own, strict=True):
        found[slot] = values
    return found


def _keeps_metrics(run: StoredRun, generation: int) -> bool:
    """Whether an exact copy would be evaluated just as its parent was."""
    before, now = (run.record.settings_at(number) for number in (generation - 1, generation))
    if now.config.evaluation.resample or now.config.evaluation.opponents or before.code != now.code:
        return False
    changed = () if before.config == now.config else differences(before.config, now.config)
    return all(key.startswith(_BOOKKEEPING) for key in changed)


def _births(
    run: StoredRun, generation: int, planned: list[Planned], last: pa.Table | None, traits: Sequence[Traits]
) -> list[Birth]:
    """The plan, with ids and with the checkpoints that each one needs. `traits` are those of `last`."""
    config = run.record.settings_at(generation).config
    rows = [] if last is None else last.select(["id", "weights_sha256"]).to_pylist()
    first_id = rows[-1]["id"] + 1 if rows else 0
    sources = [
        Parent(generation - 1, slot, row["weights_sha256"], traits=traits[slot])
        for slot, row in enumerate(rows)
    ]
    keeps_metrics = bool(rows) and _keeps_metrics(run, generation)
    update, steps_before = _update(run, config, last), run.record.steps_before(generation)
    heard, settled = None, run.record.settled_at(generation)
    if last is not None and config.development.sampled_share:
        is_fertile = _fertility(run, config, last)
        heard = plan.speakers(config.seed, config.population.islands, generation, planned, is_fertile)
    births = []
    for slot, one in enumerate(planned):
        parent, parent_id = None, None
        if one.parent_slot is not None:
            parent_id = rows[one.parent_slot]["id"]
            if config.population.inherit == "weights" or one.role == "elite":
                parent = sources[one.parent_slot]
        donors = {rows[donor]["id"]: sources[donor] for donor in one.donor_slots}
        speakers = {rows[heard[slot]]["id"]: sources[heard[slot]]} if heard and one.role != "elite" else {}
        place = first_id + slot, generation, slot
        births.append(
            Birth(
                one.role,
                one.traits,
                *place,
                parent,
                parent_id,
                donors=donors,
                speakers=speakers,
                keeps_metrics=keeps_metrics and one.role == "elite",
                settled=settled,
                strength=one.strength,
                update=update,
                is_stored=one.role != "member",
                steps_before=steps_before,
            )
        )
    return births
