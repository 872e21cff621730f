"""Makes and continues runs with the evo-ecology on Python's path, through its public names alone.

python -m tests.release.runs fixtures FOLDER    the small runs that a release leaves in tests/fixtures
python -m tests.release.runs presets FOLDER     a short run of each preset, on the texts in FOLDER/..
python -m tests.release.runs continue FOLDER    more generations of each run there, and a fork of each
"""

import sys
import types
from contextlib import chdir
from pathlib import Path

import evo

HERE = Path(__file__).parent
CELL = """
import torch, evo
from pydantic import Field

TARGET = 2.0

class Line(evo.Organism):
    class Settings(evo.Settings):
        inputs: int = Field(3, ge=1)

    def build(self):
        return torch.nn.Linear(self.settings.inputs, 1)

    def optimizer(self, model, traits):
        return torch.optim.SGD(model.parameters(), momentum=0.5)

    def loss(self, model, traits, rng):
        return (model(torch.randn(4, self.settings.inputs)) - TARGET).square().mean()

    def evaluate(self, model, traits):
        return {"loss": self.loss(model, traits, None)}
"""
SHORT = {"generations": 2, "population.size": 3, "development.steps": 4, "evaluation.sequences": 8}
TEXTS = {"task.corpus": "../texts", "founders.steps": 6}
CANONICALISER = {"task.pairs": 500, "task.test_pairs": 8, "task.batch_size": 4, "generations": 1}
PRESETS = {
    "quickstart": {},
    "languages": TEXTS,
    "ecology-fitness": TEXTS,
    "code-validation": {"task.kernel": "torch"},
    "balance-checking": {"base.steps": 10},
    "huggingface": TEXTS | {"task.model": "../model", "task.context": 32},
    "canonicaliser": CANONICALISER,
    "canonicaliser-single": CANONICALISER,
    # The preset's schedule has been lengthened since.
    "canonicaliser-sums": CANONICALISER | {"development.lr": 0.004, "development.lr_decay": 0.88},
    "canonicaliser-full": CANONICALISER | {"population.size": 1},
}


def notebook_class():
    """As Jupyter defines it: in a __main__ that has no file."""
    notebook, script = types.ModuleType("__main__"), sys.modules["__main__"]
    sys.modules["__main__"] = notebook
    try:
        exec(compile(CELL, "<cell>", "exec"), vars(notebook))
        line = {"generations": 2, "population": {"size": 3}, "development": {"steps": 3, "lr": 0.1}}
        line["traits"] = {"weight_decay": {"low": 0.0, "high": 0.5}}
        return evo.create(line, "notebook", organism=notebook.Line)
    finally:
        sys.modules["__main__"] = script


def fixtures():
    config = HERE / "classifier.toml"
    evo.evolve(evo.create(config, "own"))
    evo.evolve(notebook_class())
    from_base = {"population.inherit": "base", "optimizer.inherit": False, "base.steps": 5}
    evo.evolve(evo.create(config, "base", overrides=from_base))
    changed = {"population.size": 4, "selection.scheme": "truncation", "selection.elites": 1}
    evo.evolve(evo.fork("own", 1, "fork", overrides=changed))


def presets():
    for name, overrides in PRESETS.items():
        evo.evolve(evo.create(name, name, overrides=SHORT | overrides))


def go_on():
    for run in sorted(path.parent for path in Path().glob("*/run.json")):
        reached = evo.open_genealogy(run).status()["generation"]
        changed = {"generations": reached + 2, "mutation.weight_sigma": 0.02, "base.steps": 3}
        evo.evolve(evo.fork(run, reached, f"{run}-fork", overrides=changed))
        evo.evolve(run, generations=reached + (1 if run.name in PRESETS else 12))


if __name__ == "__main__":
    job, folder = sys.argv[1:]
    Path(folder).mkdir(exist_ok=True)
    with chdir(folder):
        {"fixtures": fixtures, "presets": presets, "continue": go_on}[job]()
    print(Path(evo.__file__).parents[1])
