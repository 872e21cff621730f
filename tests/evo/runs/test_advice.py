"""Settings that do nothing or harm still run, and the user is told."""

import pytest
import torch

import evo
from evo import presets
from evo.checks import check
from evo.config import Config
from evo.runs.advice import config_warnings
from evo.runs.definition import load_definition, overridden
from tests import own, support

SGD = "def optimizer(self, model, traits): return torch.optim.SGD(model.parameters(){})".format
BFLOAT16 = """
def build(self): return nn.Linear(200, 200).bfloat16()
def evaluate(self, model, traits): return {"loss": 0}
"""


@pytest.mark.parametrize("name", presets.names())
def test_a_preset_gets_no_warning(name):
    assert config_warnings(load_definition(name).config) == []


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"development.warmup": 100, "development.steps": 10}, "warmup = 100 is longer than the 10 steps"),
        ({"founders.warmup": 200}, "founders.warmup = 200"),
        ({"selection.maximize": True}, "selects the highest loss"),
        ({"selection.risk": "val_accuracy"}, "favours the lowest val_accuracy"),
        ({"selection.risk": {"acc": 2}}, "favours the lowest acc"),
        ({"selection.scheme": "rank", "selection.strength": 30}, "selection.strength has no effect"),
        ({"selection.fraction": 0.5}, "selection.fraction has no effect"),
        ({"selection.tournament_size": 3}, "selection.tournament_size has no effect"),
        ({"selection.ceiling": 3}, "selection.ceiling has no effect"),
        ({"selection.elites": 16}, "nobody trains"),
        ({"base.steps": 5}, "base.steps has no effect"),
        ({"stopping.min_delta": 0.1}, "stopping.min_delta has no effect"),
        ({"development.schedule_over": "run"}, "schedule_over has no effect"),
        (
            {"founders.lr": 0.1, "traits.lr": {"low": 0, "high": 1}},
            "founders.lr has no effect as the trait lr",
        ),
        ({"traits.n": {"kind": "integer", "low": 1, "high": 3, "sigma": 0.2}}, "in only 1.2% of children"),
        ({"traits.x": {"low": 0, "high": 1, "initial": 0, "factors": [2]}}, "its factors never change"),
    ],
)
def test_a_setting_that_does_nothing_or_harm_is_named(overrides, words):
    (message,) = config_warnings(Config.model_validate(overridden({}, overrides)))
    assert words in message


@pytest.mark.parametrize(
    ("members", "overrides", "words"),
    [
        (SGD(""), {}, None),
        (SGD(""), {"optimizer.betas": [0.5, 0.9]}, "optimizer.betas has no effect"),
        (SGD(""), {"optimizer.eps": 1e-3}, "optimizer.eps has no effect"),
        (
            SGD(", betas=self.config.optimizer.betas").replace("SGD", "Adam"),
            {"optimizer.betas": [0.5, 0.9]},
            None,
        ),
        (SGD(", lr=0.3"), {}, "the rate 0.3 that optimizer() sets is replaced by development.lr"),
        (SGD("").replace("SGD", "Rprop"), {"optimizer.weight_decay": 0.1}, "weight_decay has no effect"),
        ("pass", {"development.warmup": 100}, "warmup = 100"),
        (BFLOAT16.replace(".bfloat16()", ""), {"mutation.weight_sigma": 0.001, "development.steps": 0}, None),
    ],
)
@pytest.mark.slow
def test_a_run_and_check_say_the_same(tmp_path, members, overrides, words, monkeypatch):
    said = own.warnings(tmp_path, members, **overrides)
    assert [words in message for message in said] == ([True] if words else [])
    assert all(message in (tmp_path / "run" / "events.log").read_text() for message in said)
    monkeypatch.setattr(check, "_repeat_elsewhere", lambda *_: None)
    notes = check.check(str(tmp_path / "project" / "mine.toml"), overrides).notes
    assert [note for note in notes if note != "training changed no weight"] == said


def test_noise_that_rounding_loses_is_reported_with_its_true_share(tmp_path):
    members = BFLOAT16.replace("nn.Linear(200, 200)", "nn.Embedding(200, 200)")
    (message,) = own.warnings(tmp_path, members, **{"mutation.weight_sigma": 0.001, "development.steps": 0})
    rows = support.genealogy(run := tmp_path / "run")
    same = own.tensors(run, 2)["weight"] == own.tensors(run, rows[2]["parent_id"])["weight"]
    said = float(message.partition("leaves ")[2].partition("%")[0])
    assert said == pytest.approx(100 * same.float().mean().item(), abs=2) and said > 70
    assert "bfloat16" in message and "float32" in message


@pytest.mark.parametrize(("strength", "warned"), [(0.3, True), (30, False), (0, False)])
def test_selection_that_is_too_weak_for_the_metrics_scale_is_reported(tmp_path, strength, warned):
    members = "def evaluate(self, model, traits): return {'loss': traits['x']}"
    settings = {"population.size": 8, "traits.x": {"low": 0, "high": 1}, "selection": {"strength": strength}}
    said = own.warnings(tmp_path, members, generations=1, **settings)
    assert ["the effective size is 7.9" in message for message in said] == [True] * warned


@pytest.mark.slow
def test_nan_weights_with_a_finite_metric_are_reported(tmp_path):
    members = """
    def loss(self, *given): return Plain.loss(self, *given) * float("nan")
    def evaluate(self, model, traits): return {"loss": (model(torch.eye(4)).argmax(1) == 0).float().mean()}
    """
    config = own.write(tmp_path, members)
    done = support.evoctl("run", config, "--out", tmp_path / "run", "--workers", 0)
    warning = "Warning: in generation 0, 2 of 2 individuals have NaN weights but a finite risk"
    assert done.stderr.count(warning) == 1 and "warnings: 1" in done.stderr
    assert warning in (tmp_path / "run" / "report" / "report.html").read_text()
    assert torch.isnan(own.tensors(tmp_path / "run", 0)["0.weight"]).all()


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.rtf", "{\\rtf1\\ansi "), ("a.txt", "{\\rtf1 "), ("a.HTML", ""), ("a", "<!DOCTYPE html>")],
)
def test_a_corpus_file_that_is_not_plain_text_is_named(tmp_path, name, start):
    texts = support.write_corpus(tmp_path / "texts")
    settings = {"task.corpus": texts}
    assert support.warnings_of(evo.create, "languages", tmp_path / "plain", overrides=settings) == []
    (texts / name).write_text(start + (texts / "north.txt").read_text())
    (message,) = support.warnings_of(evo.create, "languages", tmp_path / "run", overrides=settings)
    assert message.startswith(f"{texts / name} is not plain text")


def test_check_notes_a_trait_whose_value_changes_nothing(tmp_path, monkeypatch):
    members = """
    def loss(self, model, traits, rng):
        model.dropout = traits["dropout"]
        assert traits["batch"] < 9, "too large"
        return Plain.loss(self, model, traits, rng) * traits["scale"] ** 9
    """
    traits = {name: {"low": 0.1, "high": 1.0} for name in ("dropout", "scale", "unread", "lr")}
    traits["batch"] = {"kind": "choice", "choices": [8, 64], "initial": 8, "resample": 0}
    monkeypatch.setattr(check, "_repeat_elsewhere", lambda *_: None)
    findings = check.check(str(own.write(tmp_path, members)), {"traits": traits, "development.lr": 0.001})
    assert findings.problem is None
    assert findings.notes == [
        "with batch = 64, the organism fails: AssertionError: too large "
        f"(mine.py, line {own.FIRST_LINE + 2})",
        "the trait dropout is read, but changes neither weights nor metrics in a few steps",
        "the trait unread was never read, so it may only drift",
    ]


def test_check_passes_a_config_whose_first_founders_errors_are_recorded(tmp_path, monkeypatch):
    members = (
        "def loss(self, model, traits, rng): return Plain.loss(self, model, traits, rng) * (1 // traits['n'])"
    )
    settings = {"development.on_error": "record", "population.size": 3}
    settings["traits.n"] = {"kind": "choice", "choices": [0, 1], "grid": [0, 0, 1], "resample": 0}
    monkeypatch.setattr(check, "_repeat_elsewhere", lambda *_: None)
    assert check.check(str(own.write(tmp_path, members)), settings).problem is None
