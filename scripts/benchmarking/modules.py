"""Small models, written as a user would write them. Their data are random, which costs the same."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import evo
from benchmarking.plain import Plain
from benchmarking.work import EVALUATED


class SetStack(evo.Stacked):
    """`task.stack` sets its stack's size."""

    class Settings(evo.Settings):
        stack: int | None = None

    @property
    def stack_size(self):
        return self.settings.stack


class Perceptron(SetStack):
    """64-128-128-10, on batches of 32."""

    def prepare(self, rng):
        return {"x": rng.standard_normal((2000, 64), np.float32), "y": rng.integers(10, size=2000)}

    def build(self):
        return nn.Sequential(
            nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
        )

    def draw_batch(self, traits, rng):
        rows = rng.integers(EVALUATED, 2000, 32)
        return self.data["x"][rows], self.data["y"][rows]

    def batch_loss(self, model, batch):
        return functional.cross_entropy(model(batch[0]), batch[1])

    def evaluation_batches(self):
        return [(self.data["x"][:EVALUATED], self.data["y"][:EVALUATED])]


class Transformer(SetStack):
    """The plain loop's module, on one sequence of 31 tokens a step."""

    def prepare(self, rng):
        return {"tokens": rng.integers(30, size=(2000, 31))}

    def build(self):
        return Plain(30)

    def draw_batch(self, traits, rng):
        return self.data["tokens"][rng.integers(EVALUATED, 2000, 1)]

    def batch_loss(self, model, batch):
        return model(batch).mean()

    def evaluation_batches(self):
        """Of a size that fits the cache."""
        return torch.tensor(self.data["tokens"][:EVALUATED]).split(50)
