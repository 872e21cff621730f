"""A LightningModule under Lightning's own Trainer, as an `evo.Trainable`. A step is one epoch."""

import logging
import shutil
import tempfile
from pathlib import Path

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import evo

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


def rings(count, seed):
    points = torch.randn(count, 2, generator=torch.Generator().manual_seed(seed))
    return points, (points.norm(dim=1) > 1).long()


class Classifier(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.lr = lr
        self.layers = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2))

    def train_dataloader(self):
        return DataLoader(TensorDataset(*rings(512, seed=0)), batch_size=32, shuffle=True)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)

    def on_train_start(self):  # By now a checkpoint has brought back the parent's rate.
        self.trainer.optimizers[0].param_groups[0]["lr"] = self.lr


class Rings(evo.Trainable):
    def setup(self, traits):
        self.model, self.work = Classifier(traits["lr"]), tempfile.TemporaryDirectory()
        self.last = Path(self.work.name, "last.ckpt")

    def step(self):
        epochs = self.steps_done + 1
        trainer = lightning.Trainer(
            max_epochs=epochs, accelerator=self.device.type, devices=1, barebones=True
        )
        trainer.fit(self.model, ckpt_path=self.last if self.last.exists() else None)
        trainer.save_checkpoint(self.last)

    def save(self, folder):
        shutil.copy(self.last, folder)

    def load(self, folder):
        shutil.copy(folder / "last.ckpt", self.last)
        self.model.load_state_dict(torch.load(self.last, map_location="cpu")["state_dict"])

    @torch.no_grad()
    def evaluate(self):
        points, outside = rings(2000, seed=1)
        return {"loss": nn.functional.cross_entropy(self.model.cpu().eval().layers(points), outside)}

    def close(self):
        self.work.cleanup()
