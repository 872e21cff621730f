"""Adapters, rewards and merges on Ray equal the same runs in one process, through a resume and a replay."""

import pytest

import actors
import evo
from evo.runs.verify import verify
from tests import language, support

pytestmark = pytest.mark.slow
CASES = {
    "adapters": {"task.adapter.dropout": 0.1, "traits.share_two": {"low": 0, "high": 3}},
    "reward": {"task.reward": "scoring:vowels", "selection.sharing": "reward", "selection.elites": 1},
    "merge": {"task.adapter.base_precision": "bfloat16", "mutation.weight_sigma": 0.001},
    "distilled": {"reproduction": {"parents": 2, "method": "distil"}, "selection.sharing": "worlds"},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory, corpus):
    with actors.cluster(cpus=2, gpus=0):
        yield language.write_model(tmp_path_factory.mktemp("llama"), corpus)


@pytest.mark.parametrize("case", CASES)
def test_on_two_workers_resumed_and_replayed(tmp_path, model, case):
    preset, settings = case.replace("distilled", "adapters"), CASES[case] | {"checkpoint.keep_every": 0}
    if case == "merge":
        experts = [language.evolved(tmp_path / str(seed), model, generations=0, seed=seed) for seed in (1, 2)]
        settings |= {"founders.checkpoints": [f"{run}:best" for run in experts]}
    here = language.evolved(tmp_path / "here", model, preset, **settings, generations=3)
    there = language.create(tmp_path / "there", model, preset, **settings, generations=1)
    evo.evolve(there)
    (tmp_path / "there-project").rename(tmp_path / "gone")
    actors.evolve(there, generations=3, workers=2)
    rows = support.genealogy(here)
    assert support.genealogy(there) == rows and len({row["weights_sha256"] for row in rows}) > 6
    assert (there / "answers.json").read_text() == (here / "answers.json").read_text()
    assert evo.replay(there, 7)["equal"] and not verify(there).problems
