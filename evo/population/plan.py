"""The plan of a generation: from the last one and the seed, each new individual's parent, donors and traits.

It is a pure function, so that a lost selection actor, a resume and a fork all make the same plan.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from evo.population import islands, pareto, reproduction, selection, sharing
from evo.population.islands import Migration
from evo.population.reproduction import Reproduction
from evo.population.selection import Floats, Role, Selection
from evo.population.traits import Trait, Value, founder_traits, inherited_traits, mutated_traits
from evo.randomness import stream


@dataclass(frozen=True)
class Breeding:
    """The settings that a plan depends on."""

    seed: int
    size: int
    traits: Mapping[str, Trait]
    selection: Selection
    reproduction: Reproduction = field(default_factory=Reproduction)
    islands: int = 1
    migration: Migration = field(default_factory=Migration)


@dataclass(frozen=True)
class Candidates:
    """The last generation, by slot."""

    risks: Floats
    """The risk is not finite for an individual that cannot be a parent, whatever the cause."""
    traits: Sequence[Mapping[str, Value]] = ()
    objectives: Floats | None = None
    """[slot, objective], with lower values better."""
    scores: Floats | None = None
    """[slot, case]"""


@dataclass(frozen=True)
class Planned:
    """One slot of the new generation."""

    role: Literal["founder"] | Role
    parent_slot: int | None
    traits: dict[str, Value]
    donor_slots: tuple[int, ...] = ()
    strength: float | None = None
    """That with which its parent was drawn, if each generation has its own."""


@dataclass(frozen=True)
class _Pool:
    """The parents of one island's offspring. Its arrays are by position among `slots`."""

    slots: NDArray[np.intp]
    standings: Floats
    """What the scheme takes for risks."""
    shared_scores: Floats | None
    children: int


def plan_generation(breeding: Breeding, generation: int, last: Candidates | None) -> list[Planned]:
    """Return an entry for each slot. `last` is None for the founders."""
    seed, slots = breeding.seed, range(breeding.size)
    if last is None and breeding.selection.scheme == "es":
        shared = founder_traits(breeding.traits, seed, 0)
        return [Planned(role, None, shared) for role in selection.roles(breeding.selection, 1, breeding.size)]
    if last is None:
        return [Planned("founder", None, founder_traits(breeding.traits, seed, slot)) for slot in slots]
    broods = [list(_brood(breeding, generation, *numbered)) for numbered in enumerate(_pools(breeding, last))]
    plan = []
    for slot, (role, parent, donors, strength) in enumerate(
        islands.migrated(broods, breeding.migration.migrants(generation))
    ):
        traits = inherited_traits(breeding.traits, last.traits[parent], seed, generation, slot)
        if role == "child":
            traits = mutated_traits(breeding.traits, traits, seed, generation, slot)
        plan.append(Planned(role, parent, traits, donors, strength))
    return plan


def fitness(breeding: Breeding, last: Candidates) -> Floats:
    """Return each individual's expected share of the next generation, times the size of its own."""
    found = np.zeros(len(last.risks))
    for pool in _pools(breeding, last):
        scale = (pool.children * len(found)) / (len(pool.slots) * breeding.size)
        found[pool.slots] += scale * selection.fitness(breeding.selection, pool.standings, pool.children)
    return found


def roles(breeding: Breeding, generation: int, is_fertile: NDArray[np.bool_]) -> list[Role]:
    """Return each slot's role. It depends on the last generation only through who is fertile."""
    broods = [
        selection.roles(breeding.selection, int(is_fertile[slots].sum()), children)
        for slots, children in _sources(breeding, is_fertile)
    ]
    return islands.migrated(broods, breeding.migration.migrants(generation))


def speakers(
    seed: int, count: int, generation: int, planned: Sequence[Planned], is_fertile: NDArray[np.bool_]
) -> list[int]:
    """Return whose text each slot trains on: any of its parent's island, of `count` islands."""
    homes, rng = islands.of_slots(len(is_fertile), count), stream(seed, "speakers", generation)
    able = [np.flatnonzero(is_fertile & (homes == island)) for island in range(count)]
    return [int(rng.choice(able[homes[one.parent_slot or 0]])) for one in planned]


def _sources(breeding: Breeding, is_fertile: NDArray[np.bool_]) -> Iterator[tuple[NDArray[np.intp], int]]:
    """Return, for each island, the slots that its offspring come from, and their number."""
    homes = islands.of_slots(len(is_fertile), breeding.islands)
    is_alive = (np.bincount(homes, is_fertile, breeding.islands) > 0).tolist()
    for island, children in enumerate(islands.sizes(breeding.size, breeding.islands)):
        yield np.flatnonzero(homes == islands.source_of(island, is_alive)), children


def _pools(breeding: Breeding, last: Candidates) -> Iterator[_Pool]:
    for slots, children in _sources(breeding, np.isfinite(last.risks)):
        standings, shared = last.risks[slots], None
        is_fertile = np.isfinite(standings)
        if breeding.selection.scheme == "pareto":
            assert last.objectives is not None
            standings = pareto.standings(np.where(is_fertile[:, None], last.objectives[slots], np.nan))
        elif last.scores is not None:
            scores = np.where(is_fertile[:, None], last.scores[slots], 0)
            shared = sharing.shared(scores, breeding.selection.sharing_strength)
            standings = np.where(is_fertile, sharing.standings(shared), np.nan)
        yield _Pool(slots, standings, shared, children)


def _brood(
    breeding: Breeding, generation: int, island: int, pool: _Pool
) -> Iterator[tuple[Role, int, tuple[int, ...], float | None]]:
    """Return each offspring's role, parent and donors, and the strength if that is set anew."""
    chosen, seed, mating = breeding.selection, breeding.seed, breeding.reproduction
    strength = selection.strength_among(chosen, pool.standings) if chosen.sets_its_strength else None
    chosen = chosen if strength is None else chosen.model_copy(update={"strength": strength})
    drawn = selection.draw(chosen, pool.standings, pool.children, stream(seed, "parents", generation, island))
    if mating.parents == 1:
        yield from ((one.role, int(pool.slots[one.parent_slot]), (), strength) for one in drawn)
        return
    rng = stream(seed, "donors", generation, island)
    ranking, chances = selection.odds(chosen, pool.standings, pool.children, rng)
    for one in drawn:
        donors = []
        if one.role == "child" and rng.random() < mating.rate:
            odds = np.zeros(len(chances)) if mating.mate == "best" else chances
            if mating.mate == "complementary":
                assert pool.shared_scores is not None
                gains = sharing.complementarity(pool.shared_scores, one.parent_slot)
                odds = gains if gains.any() else chances
            donors = reproduction.donors(mating.parents - 1, one.parent_slot, odds, ranking, rng)
        yield one.role, int(pool.slots[one.parent_slot]), tuple(pool.slots[donors].tolist()), strength
