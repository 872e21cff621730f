"""Python, the command line and HTTP give the same answers."""

import json
import subprocess
import sys

import numpy as np
import pytest
from fastapi.testclient import TestClient

from ecology import Ecology, load, query, save
from ecology.documents import to_document
from ecology.queries import QUERIES
from evoctl.server.app import create_app
from tests import support


def counted(seed):
    counts = np.random.default_rng(seed).integers(1, 50, (4, 2, 3))
    counts[seed] = counts[3]
    return Ecology.from_counts(worlds=["a", "b", "NA", "[d]"], contexts="12", tokens="x \n", counts=counts)


FIRST, OTHER = counted(0), counted(1)
CELLS = [["a", "b"], ["NA", "[d]"]]
GUESS = [[[0.5, 0.25, 0.25]] * 2, [[0.5, 0.5, 0.0]] * 2]
CASES = {
    "summary": ("--tolerance 0.01 --worlds a,b,NA", {"tolerance": 0.01, "worlds": ["a", "b", "NA"]}),
    "js": (
        "a b,NA [d] --resamples 9 --seed 3",
        {"between": ["a", ["b", "NA"], "[d]"], "resamples": 9, "seed": 3},
    ),
    "excess": ("--partition a,b|NA,[d] --beta 0.1", {"partition": CELLS, "beta": 0.1}),
    "decoder": ("--partition a,b|NA,[d]", {"partition": CELLS}),
    "decoding-gap": ("--partition a,b|NA,[d] --decoder guess.json", {"partition": CELLS, "decoder": GUESS}),
    "distances": ("--measure js --prior 0.1,0.2,0.3,0.4", {"measure": "js", "prior": [0.1, 0.2, 0.3, 0.4]}),
    "kernel": ("--k 2 --context-weights 1,0", {"k": 2, "context_weights": [1, 0]}),
    "quotient": ("", {}),
    "split": ("a,b NA --beta 0.1", {"between": [["a", "b"], "NA"], "beta": 0.1}),
    "stability": ("--partition a,b|NA,[d]", {"partition": CELLS}),
    "optimum": ("--beta 0.05", {"beta": 0.05}),
    "path": ("", {}),
    "rate-distortion": ("", {}),
    "mixture": ("other.csv --alpha 0.3", {"other": OTHER, "alpha": 0.3}),
    "gap-pairs": ("other.csv --epsilon 0.001 --alpha 0.9", {"other": OTHER, "epsilon": 0.001, "alpha": 0.9}),
    "off-ecology": ("other.csv", {"other": OTHER}),
    "sample-size": (
        "--partitions a,b|NA,[d] --partitions a,[d]|b|NA --beta0 2",
        {"partitions": [CELLS, "a,[d]|b|NA"], "beta0": 2},
    ),
}


@pytest.fixture(scope="module")
def client():
    app = create_app(ecologies={"first": FIRST, "other": OTHER}, token=None)
    with TestClient(app, base_url="http://127.0.0.1") as client:
        yield client


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(FIRST, "first.json")
    save(OTHER, "other.csv")
    (tmp_path / "guess.json").write_text(json.dumps(GUESS))


def command(*words):
    return support.in_process("ecology", *words)


@pytest.mark.parametrize("name", QUERIES)
def test_three_ways_one_answer(name, client):
    words, arguments = CASES[name]
    answer = query(FIRST, name, **arguments)
    assert json.loads(json.dumps(answer, allow_nan=False)) == answer
    assert json.loads(command(name, "first.json", *words.split(), "--json")) == answer
    for other in [{"other": "other"}, {"other": to_document(OTHER)}] if "other" in arguments else [{}]:
        assert client.post(f"/ecologies/first/{name}", json=arguments | other).json() == answer
    readable = command(name, "first.json", *words.split())
    assert all(key in readable for key in answer)


def test_answers_that_are_files(tmp_path):
    command("mixture", "first.json", "other.csv", "--alpha", "0.3", "--out", "mixed.parquet")
    assert to_document(load("mixed.parquet")) == query(FIRST, "mixture", other=OTHER, alpha=0.3)
    cells = ["first.json", "--partition", "a,b|NA,[d]", "--json"]
    (tmp_path / "best.json").write_text(command("decoder", *cells))
    assert json.loads(command("decoding-gap", *cells, "--decoder", "best.json"))["gap"] == 0


def test_a_corpus_is_built_and_asked(corpus):
    support.evoctl("ecology", "build", corpus, "--out", "built.json")
    built = load("built.json")
    assert built.worlds == ("north", "south", "west")
    assert built.counts.shape == (3, 3, 27)
    steps = json.loads(support.evoctl("ecology", "path", "built.json", "--json").stdout)["steps"]
    assert (steps[0]["beta"], steps[1]["partition"]) == (0, [["north"], ["south", "west"]])
    refused = support.evoctl("ecology", "js", "built.json", "north", "wset", "--json", status=2)
    assert (refused.stdout, refused.stderr) == ("", "Error: Unknown world 'wset'. Did you mean 'west'?\n")


def test_building_imports_neither_torch_nor_ray(corpus):
    program = (
        "import sys; from evoctl.main import app; app(sys.argv[1:], standalone_mode=False); "
        "sys.exit(str({'torch', 'ray', 'fastapi'} & set(sys.modules) or '') or 0)"
    )
    words = ["ecology", "build", corpus, "--out", "part.csv", "--worlds", "west,north", "--seed", "1"]
    subprocess.run([sys.executable, "-c", program, *words], env=support.environment(), check=True)
    assert sorted(load("part.csv").worlds) == ["north", "west"]
