"""Where older formats differ from today's, a run of theirs goes on as today's code would."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import evo
from evo.organisms.microgpt.kernel import in_rows
from evo.population import many_values
from evo.population.traits import Trait
from evo.storage import migrate, nested
from evo.storage.run import StoredRun
from evo.storage.stacks import read_individual
from evo.storage.weights import Checkpoint
from tests import support

FIXTURES = Path(__file__).parents[1] / "fixtures"


def optimizer_of(run, row):
    return read_individual(StoredRun(run), row).optimizer


def test_adams_state_of_format_1_is_inherited(tmp_path):
    run = shutil.copytree(FIXTURES / "format-1" / "own", tmp_path / "run")
    evo.evolve(run, generations=3)
    rows = support.genealogy(run)
    child = rows[-1]
    before, after = optimizer_of(run, rows[child["parent_id"]]), optimizer_of(run, child)
    names = [name for name, _ in evo.load_model(run, child["id"]).named_parameters()]
    for index, name in enumerate(names):
        state = nested.unpacked(f"AdamW/{name}", after, torch.clone)
        assert (before[f"AdamW.{index}.step"], state["step"]) == (9, 12)
        assert (state["exp_avg_sq"] >= 0.99 * before[f"AdamW.{index}.exp_avg_sq"]).all()


def test_and_that_of_format_2(tmp_path):
    run = shutil.copytree(FIXTURES / "format-2" / "fork", tmp_path / "run")
    evo.evolve(run, generations=5)
    rows = support.genealogy(run)
    child = next(row for row in rows[:-8:-1] if row["weights_sha256"] and row["slot"] % 4)
    steps = [
        nested.unpacked("AdamW/1.weight", optimizer_of(run, row), torch.clone)["step"]
        for row in (rows[child["parent_id"]], child)
    ]
    assert steps[1] == steps[0] + 2 > 2
    assert (
        StoredRun(run).record.compiled is False and json.loads((run / "run.json").read_text())["format"] >= 2
    )


def test_a_trait_named_width_in_format_1_shapes_nothing(tmp_path):
    run = shutil.copytree(FIXTURES / "format-1" / "width", tmp_path / "run")
    past = support.genealogy(run)
    assert Checkpoint.of(evo.load_model(run)).sha256 == evo.open_genealogy(run).best()["weights_sha256"]
    evo.evolve(fork := evo.fork(run, 1, tmp_path / "fork", overrides={"generations": 2}))
    evo.evolve(run, generations=2)
    rows = support.genealogy(run)
    assert rows[: len(past)] == past and rows == support.genealogy(fork) and len(rows) > len(past)
    assert evo.load_model(run, rows[-1]["id"]).attention_in_0.shape == (16, 48)
    state = read_individual(StoredRun(run), rows[-1]).optimizer
    assert in_rows(state, evo.load_model(run, rows[-1]["id"]))["step"] == 6


def test_the_test_for_selection_repeats_each_generations_own_mutation(tmp_path):
    run = shutil.copytree(FIXTURES / "format-1" / "own", tmp_path / "run")
    evo.evolve(fork := evo.fork(run, 2, tmp_path / "fork", overrides={"generations": 3}))
    evo.evolve(run, generations=4)
    assert StoredRun(run).record.format_1_until == StoredRun(fork).record.format_1_until == 2
    assert StoredRun(FIXTURES / "format-2" / "bred").record.format_1_until == -1

    rng, ones = np.random.default_rng(0), np.ones(100_000)
    small, scaled = (
        Trait(kind="integer", low=0, high=2),
        Trait(kind="integer", low=0, high=9, factors=(0.5, 2)),
    )
    old, new = (migrate.mutation(2, generation) for generation in (2, 3))
    # A step of 0.5 or more has these chances under an sd of 0.2, and of 0.5.
    assert np.mean(many_values.mutated(small, ones, [], rng, old) != 1) == pytest.approx(0.0124, abs=0.002)
    assert np.mean(many_values.mutated(small, ones, [], rng, new) != 1) == pytest.approx(0.3173, abs=0.006)
    assert [many_values.mutated(scaled, 0 * ones, [], rng, step).max() for step in (old, new)] == [0, 1]


def test_a_notebooks_stacked_class_of_format_2_loads_though_its_base_has_moved(tmp_path):
    run = shutil.copytree(FIXTURES / "format-2" / "notebook", tmp_path / "run")
    if not support.made_by_this_python(run):
        pytest.skip("a notebook's class loads only under the minor version of Python that stored it")
    assert b"evo.organisms.stacking.organism" in (run / "code" / "organism.pickle").read_bytes()
    assert evo.evaluate(run)[0]["metric_loss"] == pytest.approx(
        evo.open_genealogy(run).best()["risk"], rel=1e-5
    )
    assert evo.evolve(run, generations=2) == "finished"
