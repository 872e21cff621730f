"""The test for selection: its level, its power, and its words."""

import json
import math

import numpy as np
import pytest

import evo
from evo.genealogy import gene_drops, statistics, verdicts
from evo.population import many_values
from evo.population.traits import Trait
from evoctl.report.findings import findings
from evoctl.summary import closing_summary
from tests import support
from tests.evo.genealogy import made_up, simulated

TRAITS = {
    "linear": {"low": 0.0, "high": 1.0},
    "log": {"kind": "log", "low": 1e-5, "high": 1.0, "resample": 0.05},
    "integer": {"kind": "integer", "low": 0, "high": 9, "factors": [0.8, 1.2]},
    "text": {"kind": "choice", "choices": ["a", "b", "c"], "grid": ["a", "b"]},
    "number": {"kind": "choice", "choices": [8, 2, 4]},
}
MORE = {
    "small": {"kind": "integer", "low": 1, "high": 3},
    "scaled": {"low": 0.1, "high": 9.0, "factors": [0.5, 3]},
}


def summary(table, record):
    return verdicts.summary(table, record, statistics.per_generation(table, record))


@pytest.mark.parametrize("name", TRAITS | MORE)
def test_arrays_mutate_as_single_values_do(name):
    trait, rng, count = Trait.model_validate((TRAITS | MORE)[name]), np.random.default_rng(0), 3000
    listed = list(trait.choices or ())
    number = listed.index if listed else float
    for start in listed or (*map(trait.type, trait.bounds), trait.middle()):
        literal = np.sort([number(trait.mutated(start, rng)) for _ in range(count)])
        quick = np.sort(many_values.mutated(trait, np.full(count, float(number(start))), listed, rng))
        at = np.concatenate([literal, quick]) * (1 + 1e-9)
        # Kolmogorov and Smirnov's bound for a chance of 1 in 100,000.
        gap = np.abs(literal.searchsorted(at, "right") - quick.searchsorted(at, "right")).max() / count
        assert gap < 2.47 * math.sqrt(2 / count)


@pytest.mark.slow
@pytest.mark.parametrize(
    "chosen", [{"strength": 0.3}, {"strength": 3.0, "elites": 1}, {"scheme": "truncation", "fraction": 0.5}]
)
def test_idle_traits_pass_at_the_tests_level_however_strong_selection_is(monkeypatch, chosen):
    monkeypatch.setattr(gene_drops, "_FEW_VALUES", 0)
    runs = (simulated.evolved(seed, TRAITS, chosen, size=8, generations=10) for seed in range(200))
    passed = [
        t is not None and t.p_value <= 0.05
        for run in runs
        for t in gene_drops.tests(*run, [0]).whole.values()
    ]
    assert 0.03 <= np.mean(passed) <= 0.07


@pytest.mark.parametrize(
    ("name", "effect", "words"),
    [
        ("linear", lambda value: 30 * value, "lowered linear"),
        ("log", lambda value: -3 * math.log(value), "raised log"),
        ("text", lambda value: -9 * (value == "c"), 'favoured text = "c"'),
        ("number", lambda value: 2 * value, "favoured number = 2"),
    ],
)
@pytest.mark.slow
def test_a_trait_that_matters_is_found(name, effect, words):
    run = simulated.evolved(0, TRAITS, {"scheme": "rank"}, lambda values: effect(values[name]), size=32)
    found = summary(*run)
    assert found["traits"][name]["p_value"] <= 0.01 and found == summary(*run)
    assert found["traits"][name]["verdict"].startswith(f"Selection {words}, more than drift")
    assert all(trait.keys() == found["traits"]["linear"].keys() for trait in found["traits"].values())


def test_the_words_allow_for_the_number_of_traits_and_for_a_small_run():
    test = gene_drops.Test(0.03, 0.001, 1, "a")
    said = [verdicts.tested_verdict("x", test, count, 99, is_off=False) for count in (1, 5)]
    assert said[0].startswith("Selection favoured") and "may have" in said[1] and "among 5 traits" in said[1]
    small = summary(*simulated.evolved(0, {"x": TRAITS["linear"]}, {}, size=2, generations=1))
    assert small["traits"]["x"]["verdict"].startswith("The run is too small to tell")


def test_a_long_run_is_tested_on_its_first_generations(tmp_path, monkeypatch):
    monkeypatch.setattr(gene_drops, "MOST_VALUES", 100)
    found = evo.open_genealogy(made_up.run(tmp_path / "run", [10] * 30)).snapshot()
    assert (
        found.summary["tested_generations"] == 10 and "take the first 10 generations" in findings(found)[-3]
    )


def test_a_fork_without_selection_gets_a_verdict_of_its_own(evolved, tmp_path):
    run = evolved(**{"checkpoint.keep_every": 1, "task.by_hand": True})
    fork = evo.fork(run, 3, tmp_path / "fork", overrides={"selection.strength": 0})
    evo.evolve(fork)
    before, after = json.loads(support.in_process("stats", fork, "--json"))["summary"]["stretches"]
    assert [(part["first"], part["last"]) for part in (before, after)] == [(1, 3), (4, 5)]
    assert before["traits"]["alpha"]["p_value"] > 0 and after["traits"]["alpha"]["p_value"] is None
    alphas = [
        np.mean([row["trait_alpha"] for row in support.genealogy(fork)[6 * g : 6 * g + 6]]) for g in (3, 5)
    ]
    said = "Generations 4 to 5: Selection was off, so alpha changed by no more than drift and mutation. "
    said += f"Its mean moved by {alphas[1] - alphas[0]:+.3g}"
    assert said in support.in_process("stats", fork) and said in closing_summary(fork, "finished", None, 0)
