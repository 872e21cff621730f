"""Mutation for whole arrays of values at once. They have the distributions of `Trait`'s, not its bits.

A choice is a number here: its place in a list that the caller gives.
"""

from collections.abc import Callable, Sequence

import numpy as np

from evo.population.selection import Floats
from evo.population.traits import Trait, Value

Step = Callable[[Trait, Floats, np.random.Generator], Floats]


def admitted(trait: Trait, values: Floats, listed: Sequence[Value], rng: np.random.Generator) -> Floats:
    if not trait.choices:
        return _clipped(trait, values)
    allowed = np.array([choice in trait.choices for choice in listed])[values.astype(int)]
    return values if allowed.all() else np.where(allowed, values, _drawn(trait, values.shape, listed, rng))


def stepped(trait: Trait, values: Floats, rng: np.random.Generator) -> Floats:
    """Return numbers after a mutation's step or factor."""
    if trait.factors:
        return _multiplied(trait, values, rng.choice(trait.factors, values.shape))
    steps = trait.step_sd * rng.standard_normal(values.shape)
    return _clipped(trait, values * np.exp(steps) if trait.kind == "log" else values + steps)


def mutated(
    trait: Trait, values: Floats, listed: Sequence[Value], rng: np.random.Generator, step: Step = stepped
) -> Floats:
    moved = values if trait.choices else step(trait, values, rng)
    if not trait.resample_chance:
        return moved
    anew = rng.random(values.shape) < trait.resample_chance
    return np.where(anew, _drawn(trait, values.shape, listed, rng), moved)


def _multiplied(trait: Trait, values: Floats, factors: Floats) -> Floats:
    steps = values * factors - values
    if trait.kind == "integer":
        steps = np.where(np.abs(steps) < 1, np.sign(steps), steps)
        steps = np.where(values == 0, np.sign(factors - 1), steps)
    return _clipped(trait, values + steps)


def _drawn(trait: Trait, shape: tuple[int, ...], listed: Sequence[Value], rng: np.random.Generator) -> Floats:
    if trait.choices:
        return rng.choice(np.array([listed.index(choice) for choice in trait.choices], float), shape)
    low, high = trait.bounds
    if trait.kind == "integer":
        return rng.integers(int(low), int(high), shape, endpoint=True).astype(float)
    return (
        np.exp(rng.uniform(np.log(low), np.log(high), shape))
        if trait.kind == "log"
        else rng.uniform(low, high, shape)
    )


def _clipped(trait: Trait, values: Floats) -> Floats:
    within = np.clip(values, *trait.bounds)
    return np.rint(within) if trait.kind == "integer" else within
