"""One loop by each of the ways in, with its files beside a config."""

import shutil
import sys
from pathlib import Path

import evo
from evo.runs.definition import overridden
from tests import support

COMMAND = [sys.executable, "program.py", "{load}", "{save}", "{metrics}", "{steps}", "{seed}", "{lr}"]
WAYS = {
    "trainable": {"organism": "own:Own"},
    "tune-class": {"organism": "for_tune:Class"},
    "tune-function": {"organism": "for_tune:function"},
    "command": {"organism": "command", "task": {"command": COMMAND}},
}
ALONE = {"population.size": 1, "traits.lr": {"low": 0.0, "high": 1.0, "initial": 0.02, "sigma": 0.0}}


def config(folder, way, overrides=None):
    shutil.copytree(Path(__file__).with_name("written"), folder / "source", dirs_exist_ok=True)
    tables = WAYS[way] | {
        "generations": 2,
        "population": {"size": 3},
        "development": {"steps": 3},
        "traits": {"lr": {"kind": "log", "low": 0.001, "high": 0.1}},
        "selection": {"scheme": "truncation", "fraction": 0.34},
    }
    return support.write_config(folder / "source" / "config.toml", overridden(tables, overrides or {}))


def evolved(folder, way, overrides=None, name="run"):
    run = evo.create(config(folder, way, overrides), folder / name)
    assert evo.evolve(run) == "finished"
    return run
