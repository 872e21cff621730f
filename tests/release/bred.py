"""An organism that trains in stacks, with a frozen part, scores by case, and some individuals that fail."""

import numpy as np
import torch
from torch import nn

import evo


class Bred(evo.Stacked):
    stack_size = 2

    def prepare(self, rng):
        self.points = 6
        return {"x": rng.standard_normal((12, 3), np.float32)}

    def build(self):
        frozen = nn.Linear(3, 3, bias=False).requires_grad_(False)
        nn.init.eye_(frozen.weight)
        return nn.Sequential(frozen, nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.1), nn.Linear(4, 1))

    def draw_batch(self, traits, rng):
        assert traits["kind"] != ["frail"]
        return self.data["x"][rng.integers(self.points, size=4)]

    def batch_loss(self, model, x):
        return self.batch_metrics(model, x)["loss"].mean()

    def evaluation_batches(self):
        return [self.data["x"][self.points :]]

    def batch_metrics(self, model, x):
        errors = (model(x)[:, 0] - x.sum(1)).square()
        return {"loss": errors, "cases": torch.exp(-errors)}


def halfway(parents, traits, rng):
    return {name: (parents[0][name] + parents[1][name]) / 2 for name in parents[0]}
