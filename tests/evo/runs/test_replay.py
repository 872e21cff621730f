"""Any individual can be made again from its nearest stored ancestor."""

import json
import shutil

import pytest

import evo
from evo.runs.verify import verify
from evo.storage.weights import Checkpoint
from tests import own, support

CLASSIFIER = support.ROOT / "tests" / "release" / "classifier.toml"
PRUNING = {"generations": 5, "checkpoint.keep_last": 1, "checkpoint.keep_every": 0}


@pytest.fixture(scope="module")
def pruned(tmp_path_factory):
    """It has dropout, BatchNorm, elites, survivors, weight noise and an inherited optimiser."""
    settings = {"population.size": 4, "selection.scheme": "truncation", "selection.elites": 1}
    run = evo.create(CLASSIFIER, tmp_path_factory.mktemp("replay") / "run", overrides=PRUNING | settings)
    evo.evolve(run)
    return run


def contents(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def stored(run):
    rows = support.genealogy(run)
    return {
        row["id"] for row in rows if any(run.glob(f"weights/{row['generation']:07d}/{row['slot']:05d}-*"))
    }


def lost(run):
    """The last individual whose weights are gone."""
    return next(row for row in reversed(support.genealogy(run)) if row["id"] not in stored(run))


@pytest.mark.slow
def test_every_individual_comes_out_equal_from_its_nearest_stored_ancestor(pruned):
    before, kept, genealogy = contents(pruned), stored(pruned), evo.open_genealogy(pruned)
    assert len(kept) <= 5
    for row in support.genealogy(pruned):
        ancestors = [ancestor["id"] for ancestor in genealogy.ancestors(row["id"])[1:]]
        births = 1 + next((place for place, one in enumerate(ancestors) if one in kept), len(ancestors))
        expected = {"id": row["id"], "weights_sha256": row["weights_sha256"], "equal": True, "births": births}
        assert evo.replay(pruned, row["id"]) == expected
    assert contents(pruned) == before


def test_a_fork_of_a_pruned_generation_equals_the_original(pruned, tmp_path):
    with pytest.raises(
        evo.InputError, match=r"no weights for generation 3.*--replay makes them again in \d+ births"
    ):
        evo.fork(pruned, 3, tmp_path / "fork")
    with pytest.raises(evo.InputError, match=r"no weights for generation 6; .* are: 5$"):
        evo.fork(pruned, 6, tmp_path / "fork", replay=True)
    evo.evolve(fork := evo.fork(pruned, 3, tmp_path / "fork", replay=True))
    assert support.genealogy(fork) == support.genealogy(pruned)
    assert verify(fork).problems == []


def test_a_pruned_individual_is_exported_and_evaluated(pruned, tmp_path):
    row = lost(pruned)
    births = evo.replay(pruned, row["id"])["births"]
    with pytest.raises(evo.InputError, match=f"were not kept.*--replay makes them again in {births} birth"):
        evo.evaluate(pruned, row["id"])
    scores = json.loads(support.in_process("evaluate", pruned, row["id"], "--replay", "--json"))
    assert scores == [{"id": row["id"], "metric_loss": row["metric_loss"]}]
    support.in_process("export", pruned, row["id"], "--replay", "--out", tmp_path / "export")
    for model in (evo.load_model(tmp_path / "export"), evo.load_model(pruned, row["id"], replay=True)):
        assert Checkpoint.of(model).sha256 == row["weights_sha256"]


@pytest.mark.parametrize("preset", ["ecology-fitness", "balance-checking", "code-validation"])
@pytest.mark.slow
def test_microgpt_replays_alone_what_it_trained_in_stacks(tmp_path, corpus, preset):
    settings = {"generations": 2, "population.size": 3, "development.steps": 3, "evaluation.sequences": 4}
    settings |= (
        {"task.corpus": corpus, "founders.steps": 3} if preset == "ecology-fitness" else {"base.steps": 3}
    )
    evo.evolve(run := evo.create(preset, tmp_path / "run", overrides=PRUNING | settings))
    row = lost(run)
    assert evo.replay(run, row["id"])["equal"]
    assert support.in_process("sample", run, row["id"], "--replay", "--tokens", 5)


def test_a_replay_that_differs_says_so_and_gives_no_model(tmp_path):
    members = (
        "def loss(self, model, traits, rng): return Plain.loss(self, model, traits, np.random.default_rng())"
    )
    run = own.evolved(tmp_path, members)
    shutil.rmtree(run / "weights" / "0000000"), shutil.rmtree(run / "weights" / "0000001")
    found = json.loads(support.in_process("replay", run, 2, "--json", status=1))
    assert (found["equal"], found["births"]) == (False, 2)
    assert "evoctl check" in support.in_process("replay", run, 2, status=1)
    with pytest.raises(evo.RunFailed, match="individual 2 came out with other weights"):
        evo.fork(run, 1, tmp_path / "fork", replay=True)
    assert not (tmp_path / "fork").exists()
