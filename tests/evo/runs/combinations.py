"""Seeded draws from all the features of a run, and an organism that can take any of them."""

import random

import evo
from tests import own

METHOD = """
class Plain(Plain, evo.Distilling):
    def distillation_loss(self, model, teachers, traits, rng):
        x = torch.from_numpy(rng.standard_normal((16, 4), dtype="float32"))
        return sum((model(x) - teacher(x)).square().mean() for teacher in teachers)

def dice(parents, traits, rng):
    return {name: parents[rng.integers(len(parents))][name] + torch.randn(()) / 99 for name in parents[0]}

"""
MEMBERS = """
def build(self):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Tanh(), nn.Linear(8, 1))
    model[0].bias.detach().fill_(0.1)
    model[0].bias.requires_grad_(False)
    return model

def evaluate(self, model, traits):
    assert traits.get("frail", 0) < 0.9 or self.config.development.on_error == "fail"
    found = Plain.evaluate(self, model, traits) | {"size": model[0].weight.norm()}
    found["size"] += np.nan if traits.get("frail", 1) < 0.1 else 0
    cases = {"cases": (-model(torch.eye(4))[:, 0].abs()).exp()}
    return found | cases if self.config.selection.sharing else found
"""
CHOICES = {
    "population.size": [6, 7],
    "population.inherit": ["weights"] * 6 + ["base", "recipe"],
    "population.islands": [1, 2],
    "population.migration.every": [0, 1, 2],
    "reproduction.parents": [1, 2, 2, 3],
    "reproduction.rate": [1, 0.5],
    "reproduction.method": ["average", "slerp", "crossover", "transfer", "distil", "distil", "mine:dice"],
    "reproduction.mate": ["fitness", "fitness", "best", "complementary"],
    "selection.scheme": ["wright-fisher", "rank", "tournament", "truncation", "pareto", "none"],
    "selection.objectives": [{"loss": "min", "size": "max"}],
    "selection.sharing": [None, "cases"],
    "selection.elites": [0, 1],
    "development.on_error": ["fail", "record"],
    "development.schedule": ["constant", "cosine"],
    "optimizer.inherit": [False, False, True],
    "mutation.weight_sigma": [0, 0.01],
    "evaluation.before_mutation": [False, True],
    "checkpoint.keep": ["all", "parents"],
    "checkpoint.keep_last": [1, 2],
    "checkpoint.keep_every": [0, 3],
    "traits.frail": [{"low": 0.0, "high": 1.0, "sigma": 0.2}],
    "traits.lr": [{"kind": "log", "low": 1e-3, "high": 0.1}],
    "evaluation.resample": [False, True],
    "eras": [
        [],
        [
            {
                "start": 3,
                "set": {"population.size": 8, "selection.elites": 2, "development.on_error": "record"},
            }
        ],
        [{"start": n, "every": 2, "set": {"reproduction.parents": n}} for n in (1, 2)],
    ],
}


def drawn(seed):
    choose = random.Random(seed).choice
    return {"seed": seed, "generations": 4} | {key: choose(values) for key, values in CHOICES.items()}


def steps_in_turn(folder, settings):
    """The run, started anew for each generation."""
    run = own.create(folder, MEMBERS, METHOD, **settings, **{"stopping.hours": 1e-9})
    while evo.evolve(run) != "finished":
        pass
    return run


SHAPED = """
def build(self, traits):
    width, model = traits["width"], nn.Sequential()
    model.add_module("first", nn.Linear(4, width))
    nn.init.constant_(model.first.bias, 0.25)
    for layer in range(traits["depth"]):
        inner = nn.Sequential(nn.BatchNorm1d(width), nn.Dropout(0.1), nn.Linear(width, width))
        model.add_module(f"inner{layer}", inner)
    model.add_module("last", nn.Linear(width, 1))
    model.last.bias.requires_grad_(False).zero_()
    return model
"""
