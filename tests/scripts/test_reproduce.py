"""scripts/reproduce, scaled down, on generated corpora."""

import re
import runpy
import shutil
import sys

import pytest

from evo.storage.run import StoredRun
from tests import support
from tests.evo.corpora.sources import program


@pytest.fixture
def reproduce(monkeypatch, capsys):
    """Runs the script in this process, which has torch loaded already."""
    script = support.ROOT / "scripts" / "reproduce"
    monkeypatch.syspath_prepend(script.parent)

    def call(*args, status=0):
        monkeypatch.setattr(sys, "argv", list(map(str, [script, *args])))
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(str(script), run_name="__main__")
        printed = capsys.readouterr()
        assert ended.value.code == status, printed.err
        return printed

    return call


@pytest.mark.slow
def test_every_experiment_runs_and_resumes(reproduce, corpus, tmp_path):
    worlds = {"alice": "en fr de it fi", "commedia": "en fr it", "voynich": "eva"}
    texts = sorted(corpus.iterdir())
    for name, stems in worlds.items():
        (tmp_path / name).mkdir()
        for index, stem in enumerate(stems.split()):
            (tmp_path / name / f"{stem}.txt").write_text(texts[index % 3].read_text()[: 4000 + 100 * index])
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "made-up.lisp").write_text(program())
    out = tmp_path / "out"
    options = [
        "--out",
        out,
        "--corpora",
        tmp_path,
        "--lisp",
        tmp_path / "source",
        "--scale",
        0.002,
        "--jobs",
        1,
    ]

    table = reproduce(*options, "--paper-seeds").out
    assert table.strip() == (out / "results.md").read_text().strip()
    assert "A trial at scale 0.002" in table
    rows = [line.strip("| ").split(" | ") for line in table.splitlines() if line[2:5].endswith(" |")]
    verdicts = {letter: {row[-1] for row in rows if row[0] == letter} for letter in "ABCDEFG"}
    assert verdicts["A"] == {"yes"}
    assert all(verdicts.values()) and "**no**" in verdicts["G"]  # 24 steps teach no brackets.
    assert all((out / f"{letter}.png").read_bytes().startswith(b"\x89PNG") for letter in "ABCDEFG")

    begun = StoredRun(out / "F" / "population" / "seed-0").record
    shutil.rmtree(tmp_path / "alice")
    done = reproduce(*options, "--only", "f")
    assert "4 of 6 runs to evolve" in done.err and "above the control" in done.out
    assert StoredRun(out / "F" / "population" / "seed-0").record == begun


def test_a_missing_corpus_is_named(reproduce, tmp_path):
    assert "G needs --lisp" in reproduce("--out", tmp_path / "out", "--only", "AG", status=2).err
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_every_prediction_runs_and_gets_a_verdict(reproduce, corpus, tmp_path):
    (tmp_path / "alice").mkdir()
    texts = sorted(corpus.iterdir())
    for index, stem in enumerate(["en", "fr", "de", "it", "fi"]):
        (tmp_path / "alice" / f"{stem}.txt").write_text(texts[index % 3].read_text()[: 4000 + 100 * index])
    out = tmp_path / "out"
    table = reproduce(
        "--out", out, "--corpora", tmp_path, "--only", "HIJKLM", "--scale", 0.002, "--jobs", 1
    ).out
    for letter in "HIJKLM":
        assert re.search(
            rf"^\| {letter} \|.* ± .*\| (supported|not supported|undecided) \|$", table, re.MULTILINE
        )
        assert (out / f"{letter}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("differences", "bounds", "verdict"),
    [
        ([-3, -4, -5], {"high": 0}, "supported"),
        ([3, 4, 5], {"high": 0}, "not supported"),
        ([-3, -4, 5], {"high": 0}, "undecided"),
        ([-0.1, 0, 0.1], {"low": -0.5, "high": 0.5}, "supported"),
        ([-1, 0, 1], {"low": -0.5, "high": 0.5}, "undecided"),
        ([9], {"low": 0}, "undecided"),
    ],
)
def test_a_verdict_needs_the_whole_interval(monkeypatch, differences, bounds, verdict):
    monkeypatch.syspath_prepend(support.ROOT / "scripts")
    from reproduction.claims import Claim

    assert Claim.between("", differences, **bounds).verdict == verdict
