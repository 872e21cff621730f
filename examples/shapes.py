"""An image classifier with a backbone and a head, BatchNorm, dropout, augmentation and three splits.

It tells discs, rings, squares and crosses apart in noisy pictures that it draws itself. See shapes.toml.
"""

from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import nn

import evo

SIDE = 16
SPLITS = ("train", "validation", "test")


def block(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)
    )


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(block(1, 8), block(8, 16))
        self.dropout = nn.Dropout()
        self.head = nn.Linear(16 * (SIDE // 4) ** 2, 4)

    def forward(self, images):
        return self.head(self.dropout(self.backbone(images).flatten(1)))


class Shapes(evo.Organism):
    class Settings(evo.Settings):  # The config's [task] table.
        pictures: int = Field(600, ge=10)  # in each split
        noise: float = Field(0.5, ge=0)
        split: Literal["validation", "test"] = "validation"
        batch_size: int = Field(32, ge=2)
        freeze_backbone: bool = False

    training_settings = frozenset({"batch_size", "freeze_backbone"})  # `resume --set` may change these.
    metrics = ("loss", "accuracy")

    def prepare(self, rng):  # Runs once. Read your files here.
        arrays = {}
        for split in SPLITS:
            arrays[f"{split}_images"], arrays[f"{split}_labels"] = draw(self.settings, rng)
        self.spread = float(arrays["train_images"].std())  # Attributes are kept with the arrays.
        return arrays

    def build(self):
        model = Net().to(memory_format=torch.channels_last)
        if self.settings.freeze_backbone:
            model.backbone.requires_grad_(False).eval()  # It stays in eval mode while the head trains.
        return model

    def optimizer(self, model, traits):
        """The fastest group gets the trait `lr`, and the others keep their ratio to it."""
        kernels = [p for p in model.backbone.parameters() if p.ndim > 1]
        gains = [p for p in model.backbone.parameters() if p.ndim == 1]
        groups = [
            {"params": kernels, "lr": 0.5},
            {"params": gains, "lr": 0.5, "weight_decay": 0},  # The trait `weight_decay` leaves this alone.
            {"params": model.head.parameters(), "lr": 1.0},
        ]
        return torch.optim.SGD(groups, **traits["optimizer"])

    def loss(self, model, traits, rng):
        model.dropout.p = traits["dropout"]
        images, labels = self.tensors(
            "train", rng.integers(self.settings.pictures, size=self.settings.batch_size)
        )
        if "flip" in traits["augment"] and rng.random() < 0.5:
            images = images.flip(3)
        if "shift" in traits["augment"]:
            images = images.roll(rng.integers(-2, 3, size=2).tolist(), (2, 3))
        return nn.functional.cross_entropy(model(images), labels)

    def evaluate(self, model, traits):
        images, labels = self.tensors(self.settings.split, slice(None))
        scores = model(images)
        accuracy = (scores.argmax(1) == labels).float().mean()
        return {"loss": nn.functional.cross_entropy(scores, labels), "accuracy": accuracy}

    def tensors(self, split, rows):
        images, labels = (torch.tensor(self.data[f"{split}_{name}"][rows]) for name in ("images", "labels"))
        return (images / self.spread).to(self.device), labels.to(self.device)


def draw(settings, rng):
    """Images [picture, 1, row, column] and their labels."""
    count = settings.pictures
    labels, radius = rng.integers(4, size=count), rng.uniform(3.5, 5.5, (count, 1, 1))
    centres = rng.uniform(5.5, SIDE - 6.5, (2, count, 1, 1))
    y, x = np.abs(np.mgrid[:SIDE, :SIDE][:, None] - centres) / radius
    distance, square = np.hypot(x, y), np.maximum(x, y) < 1
    kinds = np.stack(
        [distance < 1, (distance < 1) & (distance > 0.55), square, square & (np.minimum(x, y) < 0.3)]
    )
    return rng.normal(kinds[labels, np.arange(count)], settings.noise).astype(np.float32)[:, None], labels
