"""Wright-Fisher's known results, from the random streams that runs use."""

import math

import numpy as np
import pytest

from evo.population import selection
from evo.population.selection import Selection
from evo.randomness import stream

SIZE, REPLICATES = 5, 1500


def descent(scheme, founder_risks, seed):
    """Each generation's founders, slot by slot, until one is left. Children have their founder's risk."""
    history = [np.arange(len(founder_risks))]
    while len(set(history[-1])) > 1:
        rng = stream(seed, "parents", len(history))
        drawn = selection.draw(scheme, founder_risks[history[-1]], len(founder_risks), rng)
        history.append(history[-1][[child.parent_slot for child in drawn]])
    return history


@pytest.fixture(scope="module")
def drift():
    return [descent(Selection(strength=0), np.arange(SIZE, dtype=float), seed) for seed in range(REPLICATES)]


def assert_frequency(events, chance):
    assert np.mean(events) == pytest.approx(chance, abs=4 * math.sqrt(chance * (1 - chance) / len(events)))


def test_under_drift_every_founder_fixes_with_probability_one_in_k(drift):
    for founder in range(SIZE):
        assert_frequency([history[-1][0] == founder for history in drift], 1 / SIZE)


def test_under_drift_offspring_counts_are_binomial(drift):
    for count in range(SIZE + 1):
        chance = math.comb(SIZE, count) * (1 / SIZE) ** count * (1 - 1 / SIZE) ** (SIZE - count)
        assert_frequency([(history[1] == 0).sum() == count for history in drift], chance)


@pytest.mark.parametrize("generation", [1, 2, 3, 5, 8])
def test_under_drift_founder_diversity_shrinks_by_one_in_k_a_generation(drift, generation):
    founders = np.array([history[min(generation, len(history) - 1)] for history in drift])
    differing = (founders[:, :, None] != founders[:, None, :]).sum(axis=(1, 2)) / (SIZE * (SIZE - 1))
    error = differing.std() / math.sqrt(REPLICATES)
    assert differing.mean() == pytest.approx((1 - 1 / SIZE) ** generation, abs=4 * error)


def test_an_advantage_fixes_as_often_as_the_markov_chain_says():
    advantage, copies = 0.4, np.arange(SIZE + 1)
    share = copies * math.exp(advantage) / (copies * math.exp(advantage) + SIZE - copies)
    chain = np.array([[math.comb(SIZE, k) * p**k * (1 - p) ** (SIZE - k) for k in copies] for p in share])
    chance = np.linalg.matrix_power(chain, 1000)[1, SIZE]
    risks = np.array([0.0] + [advantage] * (SIZE - 1))
    assert chance > 2 / SIZE
    assert_frequency(
        [descent(Selection(strength=1), risks, seed)[-1][0] == 0 for seed in range(1000)], chance
    )
