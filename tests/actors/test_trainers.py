"""The trainers on Ray: equal tables on any number of workers and through a kill; a spoilt worker."""

import os
import re
import signal

import pytest

import actors
import evo
from evo.runs.verify import verify
from evo.storage import curves
from evo.storage.run import StoredRun
from tests import own, support
from tests.evo.engine.test_ahead import ends_of_commits
from tests.evo.runs.test_competing import DUEL
from tests.evo.trainers.test_trainers import ABOVE

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with actors.cluster(cpus=3, gpus=0):
        yield


def said(run, pattern):
    return re.findall(pattern, "\n".join(StoredRun(run).notices()[0]))


@pytest.mark.parametrize(
    ("config", "compile", "settings"),
    [
        ("quickstart", True, {"population.size": 6, "evaluation.sequences": 20, "generations": 40}),
        (support.ROOT / "examples" / "shapes.toml", False, {}),
        (support.ROOT / "examples" / "shapes.toml", True, {}),
    ],
    ids=["quickstart", "shapes", "compiled shapes"],
)
def test_tables_are_equal_on_0_1_and_3_workers_and_through_a_kill(tmp_path, config, compile, settings):
    alone, one, three = (
        evo.create(config, tmp_path / name, overrides=settings | {"resources.compile": compile})
        for name in "013"
    )

    def kill_one(rows):
        if rows["generation"][0].as_py() == 1:
            os.kill(int(said(three, r"Lineage actor: process (\d+)")[0]), signal.SIGKILL)

    evo.evolve(alone)
    actors.evolve(one, workers=1)
    actors.evolve(three, workers=3, on_generation=kill_one)
    assert said(three, "Replacing the lineage actor")
    assert support.genealogy(alone) == support.genealogy(one) == support.genealogy(three)
    assert {StoredRun(run).record.compiled for run in (alone, one, three)} == {
        compile and config != "quickstart"
    }


SPOILING = """
stack_size = 3

def train(self, lives):
    if any(life.traits["k"] > 0.5 for life in lives):
        if not self.settings.spoils: raise IndexError
        torch.is_spoilt = True
    if hasattr(torch, "is_spoilt"):
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")
    Plain.train(self, lives)

class Settings(evo.Settings):
    spoils: bool = True
"""
ONE_ASSERTS = {
    "population.size": 6,
    "traits.k": {"low": 0.0, "high": 1.0, "grid": [0.1] * 4 + [0.9, 0.1], "sigma": 0.0},
}


def test_a_device_side_assert_is_its_individuals_error_and_ends_its_worker(tmp_path):
    settings = ONE_ASSERTS | {"development.on_error": "record", "resources.retries": 0}
    run = own.create(tmp_path, SPOILING, **settings)
    assert actors.evolve(run, workers=1) == "finished"
    assert (
        len(said(run, "Replacing the lineage actor.*device-side assert")) == 2
    )  # For its group, and for itself.
    rows = support.genealogy(run)
    assert [row["id"] for row in rows if row["error"]] == [4] and "device-side assert" in rows[4]["error"]
    plain = support.genealogy(own.evolved(tmp_path / "plain", SPOILING, **settings | {"task.spoils": False}))
    assert rows[:4] + rows[5:] == plain[:4] + plain[5:]


def test_unless_errors_are_recorded_it_fails_the_run(tmp_path):
    with pytest.raises(evo.RunFailed, match=r"individual 4 .* failed: a device-side assert"):
        actors.evolve(own.create(tmp_path, SPOILING, **ONE_ASSERTS), workers=1)


SLOW_STORE = """
def __init__(self, *given):
    super().__init__(*given)
    import time
    from evo.storage.backends.folder_writer import FolderWriter
    if "default_worker" in sys.argv[0] and not hasattr(FolderWriter, "quickly"):
        FolderWriter.quickly = FolderWriter.create_all
        FolderWriter.create_all = lambda *given: (time.sleep(1.5), FolderWriter.quickly(*given))

def evaluate(self, model, traits):
    import os, time
    if "default_worker" in sys.argv[0]:
        time.sleep(0.01)
        mark = Path(__file__).parents[2] / f"{Path(__file__).parents[1].name}-killed"
        if evo.step() == 30 and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), 9)
    return Plain.evaluate(self, model, traits)
"""
AHEAD = {"generations": 16, "population.size": 9, "mutation.weight_sigma": 0.1, "checkpoint.keep_every": 0}
STRATEGY = {"development": {}, "selection": {"scheme": "es"}, "generations": 6}


@pytest.mark.parametrize(
    ("members", "above", "settings"),
    [
        (
            f"stack_size = 3\n{SLOW_STORE}",
            ABOVE,
            {"evaluation.average": True, "reproduction.parents": 2, "founders.shared_weights": True},
        ),
        (f"stack_size = 3\n{SLOW_STORE}", ABOVE, STRATEGY),
        ("pass", DUEL, {"evaluation.opponents": 2, "generations": 4}),
    ],
    ids=["stacks, killed far ahead", "strategy", "self-play"],
)
def test_tables_are_equal_on_0_1_and_3_workers_whatever_the_store_does(tmp_path, members, above, settings):
    config = own.write(tmp_path / "project", members, above, **AHEAD | settings)
    alone, one, three = (evo.create(config, tmp_path / name) for name in "013")
    evo.evolve(alone)
    actors.evolve(one, workers=1)
    actors.evolve(three, workers=3)
    assert support.genealogy(alone) == support.genealogy(one) == support.genealogy(three)
    assert verify(one).problems == verify(three).problems == []
    assert curves.read(StoredRun(alone), 0, 99) == curves.read(StoredRun(three), 0, 99)
    if "evaluation.average" in settings:
        assert said(one, "Replacing the lineage actor") and said(three, "Replacing the lineage actor")
        assert len(ends_of_commits(one)) < 14
