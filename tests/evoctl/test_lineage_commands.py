import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import evo
from evo.storage.weights import Checkpoint
from evoctl.main import main
from tests import support
from tests.evo.genealogy import made_up, naive


@pytest.fixture
def evoctl(monkeypatch, capsys):
    """The command in this process, which spares a start-up for each call. Returns stdout, or a refusal."""

    def call(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["evoctl", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        out, err = capsys.readouterr()
        assert ending.value.code == status, out + err
        return (
            err if status else json.loads(out, parse_constant=pytest.fail) if "--json" in arguments else out
        )

    return call


@pytest.fixture
def run(tmp_path):
    return made_up.run(tmp_path / "run", [5] * 30, broken=0.1)


def test_the_folder_and_redis_alone_give_the_same_answers(evoctl, run, redis_url, monkeypatch):
    rows = support.genealogy(made_up.publish(run, redis_url))
    questions = [
        *(["lineage", name, "RUN"] for name in ("best", "mrca", "tree", "founders")),
        ["lineage", "ancestors", "RUN", "best"],
        ["lineage", "descendants", "RUN", "2"],
        ["lineage", "mrca", "RUN", "0", "1"],
        ["lineage", "show", "RUN", "9"],
        ["stats", "RUN"],
        ["stats", "RUN", "--trait", "alpha"],
    ]

    def answers(where, *options):
        return [evoctl(*(where if word == "RUN" else word for word in q), *options) for q in questions]

    found, text = answers(run, "--json"), answers(run)
    best, mrca, _, founders, ancestors, descendants, none, shown, stats, _ = found
    assert (best["id"], mrca["id"]) == (naive.best(rows), naive.mrca(rows, naive.living(rows)))
    assert [row["id"] for row in ancestors] == naive.line(rows, best["id"])
    assert [row["id"] for row in descendants] == naive.descendants(rows, 2)
    assert (none, text[6], shown["id"]) == (None, "No common ancestor yet.\n", 9)
    assert f"Since generation {founders['fixation']}," in text[3]
    assert len(stats["rows"]) == 60 and stats["summary"]["traits"]["alpha"]["verdict"] in text[8]

    monkeypatch.setenv("EVO_REDIS_URL", "redis://127.0.0.1:port")
    assert evoctl("lineage", "best", run, "--json") == best
    shutil.rmtree(run)
    assert answers("run", "--json", "--redis", redis_url) == found
    monkeypatch.setenv("EVO_REDIS_URL", redis_url)
    assert answers("run") == text
    assert [status["name"] for status in evoctl("runs", "--json")] == ["run"]


@pytest.mark.slow
def test_the_tree_folds_what_does_not_branch(evoctl, tmp_path, chain):
    lines = evoctl("lineage", "tree", made_up.run(tmp_path / "fork", [1, 1, 1, 2])).splitlines()
    assert [line.split("  generation")[0] for line in lines[:-1]] == ["0", "└─(1)─ 2", "   ├─ 3", "   └─ 4"]
    assert evoctl("lineage", "tree", chain).splitlines()[1].startswith("└─(19999)─ 20000  generation 20000")
    assert len(evoctl("lineage", "ancestors", chain, 20_000).splitlines()) == 20_002


def test_export_writes_a_file_whole_or_not_at_all(evoctl, run, tmp_path):
    file, command = tmp_path / "new" / "tree.csv", ["lineage", "export", run, "--format", "csv"]
    evoctl(*command, "--all", "--out", file)
    assert len(file.read_text().splitlines()) == 151
    rows = support.genealogy(run)
    expected = {*naive.survivors(rows), *naive.line(rows, naive.best(rows))}
    assert len(evoctl(*command).splitlines()) == 1 + len(expected)
    assert "cannot write" in evoctl(*command, "--out", file.parent, status=2)
    assert "cannot write" in evoctl(*command, "--out", file / "below", status=2)
    assert list(file.parent.iterdir()) == [file]


def test_refusals_name_their_cause(evoctl, run, tmp_path):
    assert "is not a run" in evoctl("lineage", "best", tmp_path, status=2)
    assert "from 0 to 149" in evoctl("lineage", "ancestors", run, 150, status=2)
    assert "numeric traits: alpha" in evoctl("stats", run, "--trait", "beta", status=2)
    assert "risk, alpha" in evoctl("report", run, "--trait", "beta", status=2)
    assert "no such folder" in evoctl("runs", tmp_path / "nowhere", status=2)


def test_tensorboard_reads_the_scalars_once(evoctl, run, tmp_path):
    for _ in range(2):
        rows = evoctl("stats", run, "--tensorboard", tmp_path / "board", "--json")["rows"]
    events = EventAccumulator(str(tmp_path / "board")).Reload()
    for tag in ("risk/mean", "metrics/loss"):
        assert [event.step for event in events.Scalars(tag)] == list(range(30))
        assert [event.value for event in events.Scalars(tag)] == pytest.approx([r["mean"] for r in rows[::2]])


def test_reading_imports_neither_torch_nor_ray_nor_matplotlib(run):
    imports = support.evoctl("stats", run, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "pyarrow" in modules and not modules & {"torch", "ray", "matplotlib"}


def test_a_model_loads_and_samples_from_its_run_and_from_an_export(evoctl, corpus, tmp_path):
    config = {
        "generations": 3,
        "population": {"size": 2},
        "task": {"corpus": str(corpus)},
        "development": {"steps": 3, "lr": 0.01},
        "evaluation": {"sequences": 4},
        "checkpoint": {"keep_last": 1, "keep_every": 0},
    }
    run, out = evo.create(config, tmp_path / "run"), tmp_path / "model"
    evo.evolve(run)
    best, model = evo.open_genealogy(run).best(), evo.load_model(run)
    assert Checkpoint.of(model).sha256 == best["weights_sha256"] and not model.training
    text = evoctl("sample", run, "best", "--prompt", "kan", "--tokens", 40)
    assert text.startswith("kan") and text != evoctl(
        "sample", run, "--prompt", "kan", "--tokens", 40, "--seed", 1
    )
    pruned = 1 if best["id"] == 0 else 0
    assert "were not kept" in evoctl("export", run, pruned, "--out", out, status=2) and not out.exists()
    assert "temperature" in evoctl("sample", run, "--temperature", "nan", status=2)

    evoctl("export", run, "best", "--out", out)
    assert "already holds" in evoctl("export", run, "best", "--out", out, status=2)
    shutil.rmtree(run)
    torch.testing.assert_close(load_file(out / "model.safetensors"), model.state_dict(), rtol=0, atol=0)
    assert Checkpoint.of(evo.load_model(out)).sha256 == best["weights_sha256"]
    assert evoctl("sample", out, "--prompt", "kan", "--tokens", 40) == text
    assert "alone" in evoctl("sample", out, pruned, status=2)
