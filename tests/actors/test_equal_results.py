"""Runs on Ray equal the same runs in one process."""

import pytest
import ray

import actors
import ecology
import evo
from tests import support
from tests.evo.organisms.canonicaliser.small import small_run


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with actors.cluster(cpus=2, gpus=0):
        yield


def test_with_selection_on_the_ecology_actors_excess(corpus, tmp_path, redis_url):
    overrides = {"task.corpus": corpus, "population.size": 5, "generations": 3, "evaluation.sequences": 10}
    here, there = (evo.create("ecology-fitness", tmp_path / name, overrides=overrides) for name in "ab")
    evo.evolve(here)
    actors.evolve(there, workers=2, redis=redis_url)
    assert evo.open_genealogy("b", redis_url).table() == evo.open_genealogy(there).table()
    rows, worlds = support.genealogy(there), ecology.load(here / "ecology.json")
    assert rows == support.genealogy(here)
    assert all(row["risk"] == ecology.excess(worlds, row["partition"]).excess for row in rows)

    actor = actors.EcologyActor.remote(worlds)
    for name, arguments in {"summary": {}, "path": {}, "excess": {"partition": "north|south,west"}}.items():
        assert ray.get(actor.query.remote(name, **arguments)) == ecology.query(worlds, name, **arguments)


@pytest.mark.slow
def test_a_population_of_canonicalisers_that_is_resumed(tmp_path):
    unbroken, resumed = small_run(tmp_path / "unbroken"), small_run(tmp_path / "resumed", generations=1)
    evo.evolve(unbroken)
    evo.evolve(resumed)
    actors.evolve(resumed, generations=3, workers=2)
    rows = support.genealogy(unbroken)
    assert support.genealogy(resumed) == rows
    assert len({row["weights_sha256"] for row in rows}) == len({row["trait_lr"] for row in rows}) == 12
    children = rows[3:]
    assert all(row["metric_tokens_seen"] > rows[row["parent_id"]]["metric_tokens_seen"] for row in children)
