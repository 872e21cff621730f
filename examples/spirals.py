"""A classifier of two noisy spirals, whose learning rate and dropout evolve. See spirals.toml."""

import numpy as np
import torch
from pydantic import Field
from torch import nn

import evo


class Spirals(evo.Organism):
    class Settings(evo.Settings):  # The config's [task] table.
        points: int = Field(1000, ge=10)
        noise: float = Field(0.08, ge=0)
        width: int = Field(64, ge=1)

    def prepare(self, rng):  # Runs once. The arrays are kept in the run, and come back as self.data.
        shape = (2, self.settings.points)  # A training set and a held-out set.
        labels, radius = rng.integers(2, size=shape), rng.uniform(0.2, 2, shape)
        angle = np.pi * (1.5 * radius + labels)
        points = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=-1)
        return {"points": rng.normal(points, self.settings.noise).astype(np.float32), "labels": labels}

    def build(self):
        width = self.settings.width
        hidden = [nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
        return nn.Sequential(*hidden, nn.Dropout(), nn.Linear(width, 2))

    def loss(self, model, traits, rng):  # One training step's. The trait "lr" needs no code.
        model[-2].p = traits["dropout"]
        points, labels = self.tensors(0, rng.integers(self.settings.points, size=64))
        return nn.functional.cross_entropy(model(points), labels)

    def evaluate(self, model, traits):
        points, labels = self.tensors(1, slice(None))
        scores = model(points)
        accuracy = (scores.argmax(1) == labels).float().mean()
        return {"loss": nn.functional.cross_entropy(scores, labels), "accuracy": accuracy}

    def tensors(self, part, rows):
        return [
            torch.tensor(self.data[name][part, rows], device=self.device) for name in ("points", "labels")
        ]
