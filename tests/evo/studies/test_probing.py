"""Evaluation on unseen worlds, against what runs record and a literal JS."""

import itertools
import json
import shutil

import numpy as np
import pytest
import torch

import evo
from evo.corpora.prose import long_enough, read_worlds
from evo.storage.run import StoredRun
from tests import support

SMALL = {
    "generations": 1,
    "population.size": 3,
    "founders.steps": 300,
    "evaluation.sequences": 40,
    "ecology.measure": False,
    "ecology.prefixes": 20,
    "checkpoint.keep_every": 0,
    "checkpoint.keep_last": 1,
}


def finished(out, settings):
    evo.evolve(evo.create("languages", out, overrides=SMALL | settings))
    return out


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    return finished(
        tmp_path_factory.mktemp("probed") / "run",
        {"task.corpus": corpus, "task.worlds": ["south"], "checkpoint.keep_best": 1},
    )


def test_a_new_world_is_scored_as_a_run_that_held_it_would_have(corpus, run, tmp_path):
    knowing = finished(
        tmp_path / "knowing", {"task.corpus": corpus, "task.train_weights": {"south": 1}, "generations": 0}
    )
    recorded = support.genealogy(knowing)
    found = evo.probe(knowing)
    assert [(w["world"], w["trained"]) for w in found["worlds"]] == [
        ("south", True),
        ("north", False),
        ("west", False),
    ]
    for world in found["worlds"]:
        assert world["losses"] == pytest.approx([row[f"metric_loss_{world['world']}"] for row in recorded])

    ignorant = finished(
        tmp_path / "ignorant", {"task.corpus": corpus, "task.worlds": ["south"], "generations": 0}
    )
    later = evo.probe(ignorant, [corpus])
    assert [(g["group"], g["worlds"]) for g in later["groups"]] == [
        ("trained", ["south"]),
        ("unseen", ["north", "west"]),
    ]
    assert later["worlds"][1]["loss"] == pytest.approx(found["worlds"][1]["loss"], abs=0.3)
    assert later["worlds"][1]["loss"] > later["worlds"][0]["loss"] + 0.5


def test_disagreement_is_the_js_between_average_predictions(corpus, run):
    found = evo.probe(run, [corpus])
    worlds = read_worlds([corpus], seed=0)

    def average(model, world, length):
        chunks = worlds[world].held_out
        prefixes = torch.from_numpy(chunks[long_enough(chunks, length)][:20, : length + 1]).long()
        return model(prefixes)[:, -1].double().softmax(-1).mean(0).detach().numpy()

    def js(p, q):
        return sum((r * np.log(2 * r / (p + q))).sum() for r in (p, q)) / 2

    def literal(names):
        return np.mean(
            [
                js(*(np.mean([average(model, name, length) for name in names], axis=0) for model in pair))
                for pair in itertools.combinations(models, 2)
                for length in (3, 5, 8)
            ]
        )

    models = [evo.load_model(run, individual) for individual in found["models"]]
    assert found["worlds"][1]["js"] == pytest.approx(literal(["north"]), rel=1e-3)
    assert found["groups"][1]["js"] == pytest.approx(literal(["north", "west"]), rel=1e-3)


def test_specialists_train_as_long_on_one_world(corpus, run, tmp_path):
    other = tmp_path / "other"
    other.mkdir()
    shutil.copy(corpus / "north.txt", other / "south.txt")
    options = ["--corpus", other, "--specialists", tmp_path / "experts", "--workers", 0, "--json"]
    own, namesake = json.loads(support.in_process("probe", run, *options))["worlds"]
    assert (own["world"], namesake["world"], namesake["trained"]) == ("south", "other/south", False)
    assert abs(own["above_specialist"]) < 0.3 < 0.5 < namesake["above_specialist"]
    assert "other/south" in support.in_process("probe", run, *options[:-1])
    (expert,) = (tmp_path / "experts").glob("other-*")
    assert namesake["specialist_loss"] == pytest.approx(support.genealogy(expert)[-1]["metric_loss"])
    theirs, ours = StoredRun(expert).config, StoredRun(run).config
    assert (theirs.generations, theirs.founders, theirs.development) == (1, ours.founders, ours.development)


def test_specialists_keep_the_best_traits(corpus, tmp_path):
    traits = {"lr": {"kind": "log", "low": 1e-4, "high": 1e-2}, "share_west": {"low": 0, "high": 1}}
    run = finished(tmp_path / "run", {"task.corpus": corpus, "traits": traits, "founders.steps": 5})
    expert = evo.create_specialists(run, tmp_path / "experts")[0]
    evo.evolve(expert)
    assert {row["trait_lr"] for row in support.genealogy(expert)} == {
        evo.open_genealogy(run).best()["trait_lr"]
    }


def test_what_cannot_be_probed_is_named(run, tmp_path):
    with pytest.raises(evo.InputError, match="has no generation 2"):
        evo.probe(run, generation=2)
    with pytest.raises(evo.InputError, match="has not kept that generation's weights; it has those of: 1"):
        evo.probe(run, generation=0)
    with pytest.raises(evo.InputError, match="does not exist"):
        evo.probe(run, tmp_path / "none")
    evo.evolve(worldless := evo.create(support.tiny(generations=0), tmp_path / "tiny"))
    with pytest.raises(evo.InputError, match="no worlds of text"):
        evo.probe(worldless)


@pytest.mark.slow
def test_a_run_with_eras_and_sharing_is_probed_at_a_generation_that_was_not_kept(corpus, tmp_path):
    eras = [
        {"start": 0, "set": {"task.train_weights": {"north": 1}}},
        {"start": 1, "set": {"task.train_weights": {"south": 1}, "development.lr": 0.001}},
        {"start": 9, "set": {"task.train_weights": {"west": 1}}},
    ]
    settings = {"task.corpus": corpus, "eras": eras, "selection.sharing": "worlds", "generations": 2}
    run = finished(tmp_path / "run", settings | {"founders.steps": 5})
    with pytest.raises(evo.InputError, match="--replay makes them again"):
        evo.probe(run, generation=1)
    for specialist in evo.create_specialists(run, tmp_path / "specialists"):
        assert [era.set for era in StoredRun(specialist).config.eras] == [{"development.lr": 0.001}]
        evo.evolve(specialist)
    found = evo.probe(run, generation=1, replay=True, specialists=tmp_path / "specialists")
    assert [world["world"] for world in found["worlds"] if not world["trained"]] == ["west"]
    rows = support.genealogy(run)[3:6]
    for world in found["worlds"]:
        assert world["losses"] == pytest.approx([row[f"metric_loss_{world['world']}"] for row in rows])
