"""The plan of a generation: from the last one and the seed, each new individual's parent and traits.

It is a pure function, so that a lost selection actor, a resume and a fork all make the same plan.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from evo.population import selection
from evo.population.selection import Floats, Selection
from evo.population.traits import Trait, Value, founder_traits, inherited_traits, mutated_traits
from evo.randomness import stream
from evo.rules import Rules


@dataclass(frozen=True)
class Breeding:
    """The settings that a plan depends on."""

    seed: int
    size: int
    traits: Mapping[str, Trait]
    selection: Selection
    rules: Rules


@dataclass(frozen=True)
class Candidates:
    """The last generation, by slot."""

    risks: Floats
    traits: Sequence[Mapping[str, Value]]


@dataclass(frozen=True)
class Planned:
    """One slot of the new generation."""

    role: Literal["founder", "child", "survivor", "elite"]
    parent_slot: int | None
    traits: dict[str, Value]


def plan_generation(breeding: Breeding, generation: int, last: Candidates | None) -> list[Planned]:
    """One entry for each slot. `last` is None for the founders."""
    seed, slots = breeding.seed, range(breeding.size)
    if last is None:
        return [Planned("founder", None, founder_traits(breeding.traits, seed, slot)) for slot in slots]
    drawn = selection.draw(breeding.selection, last.risks, breeding.size, stream(seed, "parents", generation))
    plan = []
    for slot, offspring in enumerate(drawn):
        traits = inherited_traits(breeding.traits, last.traits[offspring.parent_slot], seed, generation, slot)
        if offspring.role == "child":
            traits = mutated_traits(breeding.traits, traits, seed, generation, slot, breeding.rules)
        plan.append(Planned(offspring.role, offspring.parent_slot, traits))
    return plan
