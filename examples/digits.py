"""A classifier of scikit-learn's 8x8 digits that evolves without gradients. See digits.toml."""

from functools import cached_property

import numpy as np
import torch
from torch import nn

import evo


class Digits(evo.Organism):
    def prepare(self, rng):
        from sklearn.datasets import load_digits  # Workers do not need it.

        pixels, labels = load_digits(return_X_y=True)
        return {"pixels": pixels.astype(np.float32), "labels": labels}

    def build(self):
        model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(inplace=True), nn.Linear(256, 10))
        for parameter in model.parameters():
            nn.init.normal_(parameter, std=0.01)
        return model

    def evaluate(self, model, traits):
        pixels, labels = self.tensors
        right = model(pixels).cpu().numpy().argmax(1) == labels
        cases = len(right) * 4 // 5  # Selection never reads the last fifth.
        return {"accuracy": right[:cases], "held_out": right[cases:].mean()}

    @cached_property
    def tensors(self):
        return torch.tensor(self.data["pixels"], device=self.device), self.data["labels"]
