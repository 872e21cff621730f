"""Adapters, rewards and merges on Ray equal the same runs in one process, through a kill and a resume."""

import os
import re
import signal

import pytest

import actors
import evo
from evo.runs.verify import verify
from evo.storage.run import StoredRun
from tests import language, support

pytestmark = pytest.mark.slow
CASES = {
    "adapters": {"task.adapter.dropout": 0.1, "traits.share_two": {"low": 0, "high": 3}},
    "reward": {"task.reward": "scoring:vowels", "selection.sharing": "reward", "selection.elites": 1}
    | language.TOURNAMENT,
    "merge": {"task.adapter.base_precision": "bfloat16"},
    "distilled": {"reproduction": {"parents": 2, "method": "distil"}, "selection.sharing": "worlds"},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory, corpus):
    with actors.cluster(cpus=3, gpus=0):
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


@pytest.mark.parametrize("preset", ["adapters", "reward"])
def test_shared_passes_are_equal_on_0_1_and_3_workers_and_through_a_kill(tmp_path, model, preset):
    settings = {"population.size": 8, "resources.stack_size": 3, "generations": 8}
    settings |= {"task.reward": "scoring:vowels", "task.adapter.dropout": 0.1}
    alone, one, three = (language.create(tmp_path / name, model, preset, **settings) for name in "013")

    def said(pattern):
        return re.findall(pattern, "\n".join(StoredRun(three).notices()[0]))

    def kill_one(rows):
        if rows["generation"][0].as_py() == 1:
            os.kill(int(said(r"Lineage actor: process (\d+)")[0]), signal.SIGKILL)

    evo.evolve(alone)
    actors.evolve(one, workers=1)
    actors.evolve(three, workers=3, on_generation=kill_one)
    assert said("Replacing the lineage actor")
    assert support.genealogy(alone) == support.genealogy(one) == support.genealogy(three)
