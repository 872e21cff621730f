"""Donors, islands, Pareto selection and shared fitness give the same table on any workers, through a kill."""

import psutil
import pytest

import actors
import evo
from tests import own, support
from tests.actors import rig
from tests.evo.runs.combinations import MEMBERS, METHOD
from tests.evo.trainers import stacking

pytestmark = pytest.mark.slow
ISLANDS = {"population.islands": 2, "population.migration.every": 2}
PARETO = {"selection.scheme": "pareto", "selection.objectives": {"loss": "min", "size": "max"}}
SHARING = {"selection.sharing": "cases", "reproduction.mate": "complementary", "selection.elites": 1}
CASES = {
    "average": ISLANDS | {"optimizer.inherit": True},
    "slerp": PARETO,
    "crossover": SHARING | {"mutation.weight_sigma": 0.01},
    "transfer": ISLANDS | PARETO | {"checkpoint.keep": "parents"},
    "distil": ISLANDS | SHARING,
    "mine:dice": {"reproduction.rate": 0.5, "resources.checkpoint_mb": 0},
}


@pytest.fixture(scope="module")
def cluster():
    with rig.nodes(gpus=[1, 1, 1]) as nodes:
        yield nodes


@pytest.mark.parametrize("method", CASES)
def test_on_0_1_and_3_workers(tmp_path, cluster, method):
    settings = {"generations": 4, "population.size": 8, "resources.device": "cpu"} | CASES[method]
    settings |= {"reproduction.parents": 3, "reproduction.method": method}
    expected = support.genealogy(own.evolved(tmp_path / "0", MEMBERS, METHOD, **settings))
    assert any(row["donor_ids"] for row in expected)
    for workers in (1, 3):
        run = own.create(tmp_path / str(workers), MEMBERS, METHOD, **settings)
        actors.evolve(run, workers=workers, address=cluster.address)
        assert repr(support.genealogy(run)) == repr(expected)
    assert evo.replay(run, len(expected) - 1)["equal"]


def test_through_the_kill_of_a_worker_and_of_the_driver(cluster, subject):
    breeding = {"reproduction.parents": 3, "reproduction.method": "crossover", "population.size": 8}
    run = subject(generations=10_000, **rig.RICH | ISLANDS | breeding | {"checkpoint.keep": "parents"})
    run.start("--address", cluster.address, "--workers", 3)
    run.advance()
    run.until(lambda: len(run.lineage_actors()) == 3)
    psutil.Process(min(run.lineage_actors())).kill()
    run.advance()
    run.driver.kill()
    run.driver.wait()
    run.resume("--address", cluster.address, "--workers", 2, more=3)
    run.finish()
    assert support.genealogy(run.path) == run.undisturbed()


def test_eras_shapes_and_sampled_text_on_0_1_and_3_workers(tmp_path, cluster, corpus):
    cycle = [
        {
            "start": 1,
            "every": 2,
            "set": {"task.evaluation_weights": {"north": 1}, "development.sampled_share": 0.5},
        },
        {"start": 2, "every": 2, "set": {"task.evaluation_weights": {"west": 1}, "reproduction.parents": 2}},
    ]
    settings = {"task.corpus": corpus, "generations": 4, "population.size": 6, "eras": cycle, **ISLANDS}
    settings |= {
        "traits.width": {"kind": "choice", "choices": [16, 32], "resample": 0.5},
        "optimizer.inherit": True,
    }
    settings |= {
        "evaluation": {"sequences": 5, "samples": 9},
        "ecology.measure": False,
        "resources.device": "cpu",
    }
    here, *others = (evo.create("languages", tmp_path / name, overrides=settings) for name in "013")
    evo.evolve(here)
    for run in others:
        actors.evolve(run, workers=int(run.name), address=cluster.address)
        assert repr(support.genealogy(run)) == repr(support.genealogy(here))
    assert evo.replay(run, 29)["equal"] and evo.replay(run, 17)["births"] > 2


def test_stacks_on_0_1_and_3_workers(tmp_path, cluster):
    settings = (
        stacking.SETTINGS | ISLANDS | {"population.size": 10, "generations": 3, "resources.device": "cpu"}
    )
    code = "stack_size = 4", stacking.above(noise=0.2)
    expected = support.genealogy(own.evolved(tmp_path / "0", *code, **settings))
    for workers in (1, 3):
        actors.evolve(
            run := own.create(tmp_path / str(workers), *code, **settings),
            workers=workers,
            address=cluster.address,
        )
        assert support.genealogy(run) == expected
