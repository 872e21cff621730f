"""An organism as a user might write it, with every kind of state that a child inherits."""

import numpy as np
import torch
from torch import nn

import evo


class Classifier(evo.Organism):
    class Settings(evo.Settings):
        width: int = 4

    def prepare(self, rng):
        images = rng.normal(size=(40, 2, 3, 3)).astype(np.float32)
        return {"images": images, "labels": (images[:, 0].sum((1, 2)) > 0).astype(np.int64)}

    def build(self):
        width = self.settings.width
        backbone = nn.Sequential(nn.Conv2d(2, width, 2), nn.BatchNorm2d(width).eval(), nn.Flatten())
        head = nn.Sequential(nn.BatchNorm1d(4 * width), nn.Dropout(0.2), nn.Linear(4 * width, 2))
        return nn.Sequential(backbone, head).to(memory_format=torch.channels_last)

    def optimizer(self, model, traits):
        groups = [{"params": model[0].parameters(), "lr": 1e-4}, {"params": model[1].parameters()}]
        return torch.optim.AdamW(groups, fused=True)

    def loss(self, model, traits, rng):
        rows = rng.integers(30, size=4 * traits["batches"])
        return nn.functional.cross_entropy(*self.scored(model, rows))

    def evaluate(self, model, traits):
        return {"loss": nn.functional.cross_entropy(*self.scored(model, np.arange(30, 40)))}

    def scored(self, model, rows):
        images, labels = (torch.from_numpy(self.data[name][rows]) for name in ("images", "labels"))
        return model(images), labels
