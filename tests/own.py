"""A user's project: a small organism in a file of its own, with some members replaced."""

import textwrap

import torch

import evo
from evo.runs.definition import overridden
from tests import support

PLAIN = """\
import sys
from pathlib import Path
import numpy as np, torch, evo
from torch import nn

class Plain(evo.Organism):
    def build(self):
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def loss(self, model, traits, rng):
        x = torch.from_numpy(rng.standard_normal((16, 4), dtype="float32")).to(self.device)
        return (model(x) - x.sum(1, keepdim=True)).square().mean()

    def evaluate(self, model, traits):
        return {"loss": Plain.loss(self, model, traits, np.random.default_rng(0))}

"""
FIRST_LINE = PLAIN.count("\n") + 2
"""That of the first line of `members`, if nothing stands `above`."""
CONFIG = {
    "organism": "mine:Mine",
    "generations": 2,
    "population": {"size": 2},
    "development": {"steps": 3, "lr": 0.05},
    "selection": {"scheme": "rank"},
    "checkpoint": {"keep_every": 1},
}


def write(folder, members="pass", above="", **overrides):
    """Writes mine.py and its config, and returns the config's path."""
    folder.mkdir(parents=True, exist_ok=True)
    body = textwrap.indent(textwrap.dedent(members).strip("\n"), "    ")
    (folder / "mine.py").write_text(f"{PLAIN}{textwrap.dedent(above)}class Mine(Plain):\n{body}\n")
    return support.write_config(folder / "mine.toml", overridden(CONFIG, overrides))


def create(folder, members="pass", above="", **overrides):
    return evo.create(write(folder / "project", members, above), folder / "run", overrides=overrides)


def evolved(folder, members="pass", above="", **overrides):
    run = create(folder, members, above, **overrides)
    assert evo.evolve(run) == "finished"
    return run


def warnings(folder, members="pass", above="", **overrides):
    """Of making a run and evolving it."""
    return support.warnings_of(evolved, folder, members, above, **overrides)


def tensors(run, individual):
    return evo.load_model(run, individual).state_dict()


def equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def local(value):
    """A class with no module to import, as a notebook's has none. Its loss is this value."""

    class Local(evo.Organism):
        def build(self):
            return torch.nn.Linear(1, 1)

        def evaluate(self, model, traits):
            return {"loss": value}

    return Local
