"""Runs on Ray equal the same runs in one process."""

import re

import pytest
import ray

import actors
import ecology
import evo
from tests import own, support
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


@pytest.mark.slow
def test_with_recorded_errors_a_time_limit_warnings_and_a_callback(tmp_path):
    members = """
    def prepare(self, rng): self.limit = 8
    def loss(self, model, traits, rng):
        assert sum(traits["widths"]) <= self.limit, "too wide"
        return Plain.loss(self, model, traits, rng)
    """
    widths = {"kind": "choice", "choices": [[4, 4], [64]], "grid": [[4, 4], [64]], "resample": 0.5}
    settings = {"traits.widths": widths, "population.size": 6, "development.on_error": "record"}
    settings |= {"development.warmup": 9, "development.schedule_over": "birth"}
    here = own.evolved(tmp_path / "here", members, **settings)
    there, seen = own.create(tmp_path / "there", members, **settings, **{"stopping.hours": 1e-9}), []
    assert actors.evolve(there, workers=2, on_generation=seen.append) == "stopped"
    evo.amend(there, overrides={"stopping.hours": None})
    said = support.warnings_of(actors.evolve, there, workers=1, on_generation=seen.append)
    assert repr(support.genealogy(there)) == repr(support.genealogy(here))
    assert [rows["generation"][0].as_py() for rows in seen] == [0, 1, 2]
    assert ["warmup = 9" in message for message in said] == [True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("death", "cause"),
    [
        ("import os; os._exit(3)", rf"exited with status 3 \(mine\.py, line {own.FIRST_LINE}\)"),
        ("import ctypes; ctypes.string_at(0)", rf"Segmentation fault \(mine\.py, line {own.FIRST_LINE}\)"),
        ("import os; os.kill(os.getpid(), 9)", "died without a word: something killed it"),
        ("sys.exit(0)", rf"SystemExit.*mine\.py, line {own.FIRST_LINE}"),
    ],
)
def test_a_workers_death_is_reported_with_its_cause(tmp_path, death, cause):
    run = own.create(
        tmp_path, f"def loss(self, *given): {death}", **{"resources.retries": 0, "population.size": 1}
    )
    with pytest.raises(evo.RunFailed, match=f"individual 0 .*{cause}") as failure:
        actors.evolve(run, workers=1)
    assert "memory" not in str(failure.value)
    assert re.search(cause.partition(".*mine")[0], (run / "events.log").read_text())
