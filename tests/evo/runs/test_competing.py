"""Self-play: fitness from matches within a generation."""

from collections import Counter

import pytest

import evo
from evo.runs.verify import verify
from tests import own, support

DUEL = """
class Plain(Plain, evo.Competing):
    evaluate = evo.Competing.evaluate

    def evaluate_against(self, model, opponents, traits):
        strengths = [float(one[2].bias) for one in (model, *opponents)]
        assert not any(one.training for one in (model, *opponents))
        met = {f"met_{index}": one for index, one in enumerate(strengths)}
        lost = np.mean([other > strengths[0] for other in strengths[1:]])
        return {"loss": lost + np.random.rand() / 99} | met
"""
SETTINGS = {"population.size": 5, "evaluation.opponents": 2, "generations": 3, "selection.elites": 1}


def test_each_meets_others_of_its_own_generation_and_is_met_as_often(tmp_path):
    rows = support.genealogy(run := own.evolved(tmp_path, "pass", DUEL, **SETTINGS))
    for generation in (rows[first : first + 5] for first in range(0, 20, 5)):
        own_strengths = [float(evo.load_model(run, row["id"])[2].bias.detach()) for row in generation]
        assert [row["metric_met_0"] for row in generation] == own_strengths
        met = [row[f"metric_met_{index}"] for row in generation for index in (1, 2)]
        assert Counter(met) == Counter(own_strengths * 2)
        assert all(
            row["metric_met_0"] not in (row["metric_met_1"], row["metric_met_2"]) for row in generation
        )
    assert evo.open_genealogy(run).best()["generation"] == 3 and verify(run).problems == []


def test_it_is_exact_through_resume_fork_and_replay(tmp_path):
    rows = support.genealogy(unbroken := own.evolved(tmp_path / "a", "pass", DUEL, **SETTINGS))
    run = own.evolved(
        tmp_path / "b", "pass", DUEL, **SETTINGS | {"generations": 1, "resources.checkpoint_mb": 0}
    )
    evo.evolve(fork := evo.fork(run, 1, tmp_path / "fork", overrides={"generations": 3}))
    evo.evolve(run, generations=3)
    assert support.genealogy(run) == support.genealogy(fork) == rows and evo.replay(unbroken, 19)["equal"]


def test_its_own_evaluate_adds_metrics_and_a_failed_individual_does_not_play(tmp_path):
    members = """
    def evaluate(self, model, traits): return {"fixed": 3}
    def train(self, lives): assert lives[0].slot != 2
    """
    rows = support.genealogy(
        own.evolved(tmp_path, members, DUEL, **SETTINGS, **{"development.on_error": "record"})
    )
    assert [(bool(row["error"]), row["metric_fixed"] == 3) for row in rows] == [
        (s % 5 == 2, s % 5 != 2) for s in range(20)
    ]


@pytest.mark.parametrize(
    ("above", "opponents", "said"),
    [
        (DUEL, 0, "set evaluation.opponents"),
        ("", 1, "needs an evo.Competing"),
        (DUEL, 2, "a larger population"),
    ],
    ids=[*"abc"],
)
def test_opponents_and_the_base_class_go_together(tmp_path, above, opponents, said):
    with pytest.raises(evo.InputError, match=said):
        own.evolved(tmp_path, "pass", above, **{"evaluation.opponents": opponents})


def test_a_diverged_model_meets_nobody_and_an_opponent_has_what_it_hands_on(tmp_path):
    members = """
    def build(self):
        model = Plain.build(self)
        model.memory = evo.HandedOn(age=0)
        return model
    def train(self, lives):
        lives[0].model.memory.age += 1
        lives[0].model[2].bias.data += np.nan if lives[0].slot == 1 else 0
    def evaluate_against(self, model, opponents, traits):
        return {"loss": sum(one[2].bias for one in opponents), "age": opponents[0].memory.age}
    """
    rows = support.genealogy(own.evolved(tmp_path, members, DUEL, **SETTINGS | {"selection.elites": 0}))
    assert [row["slot"] for row in rows if row["risk"] != row["risk"]] == [1] * 4
    assert all(row["metric_age"] == row["generation"] + 1 for row in rows if row["slot"] != 1)
