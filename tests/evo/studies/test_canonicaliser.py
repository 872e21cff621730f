import json

import numpy as np
import pytest
import torch

import evo
from evo.organisms.canonicaliser import probes
from evo.organisms.canonicaliser.corpus import grammar_named
from evo.organisms.canonicaliser.stimuli import Stimuli
from evo.storage.arrays import read_arrays
from evo.storage.run import StoredRun
from evo.storage.weights import Checkpoint
from evo.studies import canonicaliser as study
from tests import support
from tests.evo.organisms.canonicaliser.small import organism_of, small_run


@pytest.fixture
def brief(monkeypatch):
    """For tests of what `measure` puts together, which need no precise figures."""
    monkeypatch.setattr("evo.organisms.canonicaliser.stimuli.PAIRS", 10)
    monkeypatch.setattr("evo.organisms.canonicaliser.necessity.BACKGROUNDS", 5)
    monkeypatch.setattr("evo.organisms.canonicaliser.probes._EPOCHS", 2)


def command(*args):
    return support.in_process("canonicaliser", *args)


def test_probes_tell_linear_from_nonlinear_from_absent():
    torch.manual_seed(0)
    codes = torch.randn(3000, 6)
    signs = (codes > 0).long()
    faint = codes * torch.tensor([0.01, 1, 1, 1, 1, 1]) + 5

    def scores(labels):
        return probes.accuracies(faint[:2500], labels[:2500], faint[2500:], labels[2500:])

    assert scores(signs[:, :2])["linear"] > 0.93
    parity = scores(signs[:, :1] ^ signs[:, 1:2])
    assert parity["linear"] < 0.65 and parity["nonlinear"] > 0.93
    assert max(scores(torch.randint(2, (3000, 1))).values()) < 0.57


@pytest.mark.parametrize("name", ["events", "sums"])
def test_pairs_differ_in_one_factor_and_use_no_name_that_a_probe_learns_from(name):
    grammar = grammar_named(name)
    stimuli = Stimuli(grammar, 400, seed=0)

    def names(rows):
        columns = [factor.columns[0] for factor in grammar.factors.values() if factor.holds_names]
        return {value for column in columns for value in rows[column].tolist() if value < 100}

    taught = names(stimuli.pools["some names"])
    assert len(taught) == 60 and not taught & names(stimuli.pools["other names"])
    for factor, pairs in stimuli.pairs.items():
        base, other = pairs.T
        varied = {column for column in pairs.dtype.names if (base[column] != other[column]).any()}
        assert varied == ({"agent", "patient"} if factor == "role" else set(grammar.factors[factor].columns))
        assert len(pairs) == 300 and (base != other).all() and grammar.legal(pairs.ravel()).all()
        assert not taught & names(pairs.ravel())


def test_roles_are_learnt_on_actives_and_tested_on_passives():
    grammar = grammar_named("events")
    stimuli = Stimuli(grammar, 200, seed=0)
    reading = stimuli.readings["role"]
    for pool, passive in ((reading.training, False), (reading.testing, True)):
        rows = stimuli.pools[pool]
        assert (rows["patient"] < 100).all()
        assert {"by" in words for words in grammar.vocabulary.read(grammar.surface(rows))} == {passive}


def test_a_decoder_that_ignores_tense_certifies_no_tense_pair_and_has_a_lens_of_a_half():
    organism = organism_of()
    pairs = Stimuli(organism.grammar, 200, seed=0).pairs

    def always_past(model, rows):
        said = rows.copy()
        said["tense"] = 0
        return np.pad(organism.grammar.canonical(said), ((0, 0), (0, 1)))

    organism.encode, organism.decode = lambda model, rows: rows, always_past
    assert study.certification(organism, None, pairs["tense"]) == {"certified": 0, "lens": 0.5}
    past = np.mean(pairs["role"]["tense"] == 0)
    assert study.certification(organism, None, pairs["role"]) == {"certified": past, "lens": 1}


def test_the_untrained_copy_is_the_founder_before_training_and_certifies_nothing(tmp_path):
    organism = organism_of()
    model = study.untrained(organism)
    with torch.no_grad():
        for pairs in Stimuli(organism.grammar, 200, seed=0).pairs.values():
            assert study.certification(organism, model, pairs[:50]) == {"certified": 0, "lens": 0}
    unborn = {"task.pairs": 10, "task.test_pairs": 2, "founders.steps": 0, "generations": 0}
    evo.evolve(run := evo.create("canonicaliser-single", tmp_path / "run", overrides=unborn))
    assert support.genealogy(run)[0]["weights_sha256"] == Checkpoint.of(model).sha256


@pytest.mark.slow
def test_measuring_several_seeds_gives_their_spread(tmp_path, brief):
    runs = [small_run(tmp_path / f"seed{seed}", seed=seed, generations=0) for seed in range(2)]
    for run in runs:
        evo.evolve(run)
    found = json.loads(command("measure", *runs, "--sentences", 200, "--json"))
    losses = [run["trained"]["metrics"]["loss"] for run in found["runs"]]
    assert losses[0] != losses[1]
    assert list(found["runs"][0]["trained"]["metrics"]) == organism_of().metrics
    spread = {"mean": np.mean(losses), "min": min(losses), "max": max(losses)}
    assert found["spread"]["trained"]["metrics"]["loss"] == spread
    assert found["spread"]["untrained"]["metrics"]["loss"]["min"] > max(losses)
    assert set(found["runs"][0]["untrained"]["probes"]) == {*found["excess"], "role"}


def test_the_twin_is_measured_without_a_lens(tmp_path, brief):
    run = small_run(tmp_path / "twin", generations=0, **{"task.grammar": "sums", "task.target": "surface"})
    evo.evolve(run)
    tables = command("measure", run, "--sentences", 200)
    assert "excess (surface)" in tables and "large_totals_exact_match" in tables and "lens" not in tables


def test_runs_that_cannot_be_measured_are_refused(tmp_path):
    canonical, twin = small_run(tmp_path / "a"), small_run(tmp_path / "b", **{"task.target": "surface"})
    with pytest.raises(evo.InputError, match="no individual to measure"):
        command("measure", canonical)
    with pytest.raises(evo.InputError, match="has events and surface"):
        command("measure", canonical, twin)
    with pytest.raises(evo.InputError, match="microgpt, not the canonicaliser"):
        command("corpus", "quickstart")


def test_corpus_statistics_are_those_of_the_stored_corpus(tmp_path):
    run = evo.create("canonicaliser", tmp_path / "run", overrides={"task.pairs": 500, "task.test_pairs": 2})
    rows = read_arrays(StoredRun(run).data)["corpus"]
    settings = ["--set", "task.pairs=500", "--set", "task.test_pairs=2"]
    found = json.loads(command("corpus", "canonicaliser", *settings, "--json"))
    assert found["surface"]["tokens"] == np.count_nonzero(grammar_named("events").surface(rows))
