import math
from collections import Counter

import numpy as np
import pytest

from evo import InputError
from evo.population.traits import Trait, founder_traits, mutated_traits
from evo.settings import validated


def mutants(trait, value, count=2000):
    rng = np.random.default_rng(0)
    return [trait.mutated(value, rng) for _ in range(count)]


def test_sigma_is_the_spread_on_the_traits_own_scale():
    assert np.std(mutants(Trait(low=-50, high=50, sigma=2), 0.0)) == pytest.approx(2, rel=0.06)
    assert np.std(mutants(Trait(low=-50, high=50), 0.0)) == pytest.approx(10, rel=0.06)
    steps = np.log(mutants(Trait(kind="log", low=1e-9, high=1e9, sigma=0.5), 1.0))
    assert (steps.mean(), steps.std()) == pytest.approx((0, 0.5), abs=0.04)


def test_without_mutation_a_value_keeps_every_bit():
    assert set(mutants(Trait(kind="log", low=1e-6, high=1, sigma=0), 0.003, 20)) == {0.003}
    assert set(mutants(Trait(kind="choice", choices=("a", "b"), resample=0), "a", 20)) == {"a"}


def test_factors_and_resampling_share_the_children():
    counts = Counter(mutants(Trait(low=0, high=100, factors=(0.5, 2), resample=0.25), 10.0))
    assert (counts[5] / 2000, counts[20] / 2000) == pytest.approx((0.375, 0.375), abs=0.04)


@pytest.mark.parametrize(("value", "children"), [(1, {0, 2}), (2, {1, 3}), (-2, {-1, -3}), (50, {40, 60})])
def test_factors_move_even_a_small_integer(value, children):
    assert set(mutants(Trait(kind="integer", low=-99, high=99, factors=(0.8, 1.2)), value, 50)) == children


def test_founders_cover_their_range_evenly_on_its_scale():
    traits = {
        "rate": Trait(kind="log", low=1e-6, high=1, initial=(1e-4, 1e-2)),
        "depth": Trait(kind="integer", low=1, high=3),
        "alpha": Trait(low=0, high=1, grid=(0, 0.5)),
    }
    founders = [founder_traits(traits, 0, slot) for slot in range(900)]
    exponents = [math.log10(founder["rate"]) for founder in founders]
    assert np.quantile(exponents, [0, 0.5, 1]) == pytest.approx([-4, -3, -2], abs=0.12)
    assert np.bincount([founder["depth"] for founder in founders]) == pytest.approx(
        [0, 300, 300, 300], abs=55
    )
    assert [founder["alpha"] for founder in founders[:3]] == [0, 0.5, 0]


def test_a_trait_mutates_the_same_whatever_other_traits_there_are():
    trait, parent = Trait(low=0, high=1), {"a": 0.5, "b": 0.5}
    both = mutated_traits({"a": trait, "b": trait}, parent, 0, 1, 0)
    assert both["a"] != both["b"] == mutated_traits({"b": trait}, parent, 0, 1, 0)["b"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"low": 0}, "needs low and high"),
        ({"low": 2, "high": 1}, "not a range"),
        ({"low": -1e308, "high": 1e308}, "not a range"),
        ({"kind": "log", "low": 0, "high": 1}, "low above 0"),
        ({"kind": "integer", "low": 0.5, "high": 3}, "whole numbers"),
        ({"kind": "integer", "low": 0, "high": 3, "initial": 1.5}, "not a whole number from 0 to 3"),
        ({"low": 0, "high": 1, "initial": [0.5, 2]}, "not a number from 0 to 1"),
        ({"low": 0, "high": 1, "sigma": 1, "factors": [2]}, "not both"),
        ({"choices": [1, 2]}, "choices need kind"),
        ({"kind": "choice", "choices": [1, "two"]}, "all numbers, all text"),
        ({"kind": "choice", "choices": [1, 2**70]}, r"up to 2\^53"),
        ({"kind": "choice", "choices": ["a"], "initial": "b"}, "not one of"),
    ],
)
def test_an_impossible_trait_is_refused(table, message):
    with pytest.raises(InputError, match=message):
        validated(Trait, table)


@pytest.mark.parametrize(("low", "high"), [(1, 3), (0, 1), (-2, 2), (1, 6), (1, 100)])
def test_at_least_one_child_in_ten_differs_in_an_integer(low, high):
    trait = Trait(kind="integer", low=low, high=high)
    for value in (low, (low + high) // 2, high):
        assert np.mean(np.array(mutants(trait, value)) != value) > 0.1


def test_factors_move_an_integer_off_zero():
    assert set(mutants(Trait(kind="integer", low=0, high=9, factors=(0.8, 1.2)), 0, 50)) == {0, 1}
