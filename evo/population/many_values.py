"""A trait's rules for whole arrays of values at once. They have the distributions of `Trait`'s, not its bits.

A choice is a number here: its place in a list that the caller gives.
"""

from collections.abc import Sequence

import numpy as np

from evo.population.selection import Floats
from evo.population.traits import Trait, Value
from evo.rules import Rules


def admitted(trait: Trait, values: Floats, listed: Sequence[Value], rng: np.random.Generator) -> Floats:
    if not trait.choices:
        return _clipped(trait, values)
    allowed = np.array([choice in trait.choices for choice in listed])[values.astype(int)]
    return values if allowed.all() else np.where(allowed, values, _drawn(trait, values.shape, listed, rng))


def mutated(
    trait: Trait, values: Floats, listed: Sequence[Value], rng: np.random.Generator, rules: Rules
) -> Floats:
    if trait.choices:
        moved = values
    elif trait.factors:
        moved = _multiplied(trait, values, rng.choice(trait.factors, values.shape), rules)
    else:
        steps = trait.step_sd(rules) * rng.standard_normal(values.shape)
        moved = _clipped(trait, values * np.exp(steps) if trait.kind == "log" else values + steps)
    if not trait.resample_chance:
        return moved
    anew = rng.random(values.shape) < trait.resample_chance
    return np.where(anew, _drawn(trait, values.shape, listed, rng), moved)


def _multiplied(trait: Trait, values: Floats, factors: Floats, rules: Rules) -> Floats:
    steps = values * factors - values
    if trait.kind == "integer":
        steps = np.where(np.abs(steps) < 1, np.sign(steps), steps)
        if rules.small_integers_mutate:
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
