"""Users' own models, with dropout and BatchNorm."""

from typing import Any

import numpy as np
import torch
from benchmarking.modules import SetStack

import evo


class Adapted(evo.Organism):
    """A frozen layer of 64 MB before a small one that trains, with dropout and BatchNorm."""

    class Settings(evo.Settings):
        spoil: bool = False
        """Training changes the frozen layer after all."""
        pool: bool = False
        """With an operation that has no deterministic CUDA kernel."""

    def build(self) -> torch.nn.Module:
        wide = torch.nn.Linear(4096, 4096, bias=False).requires_grad_(False)
        wide.weight.data = torch.randn(4096, 4096, generator=torch.Generator().manual_seed(0)) / 64
        return torch.nn.Sequential(
            wide, torch.nn.BatchNorm1d(4096), torch.nn.Dropout(0.1), torch.nn.Linear(4096, 8)
        )

    def loss(self, model: Any, traits: Any, rng: np.random.Generator) -> torch.Tensor:
        inputs = torch.from_numpy(rng.standard_normal((32, 4096), dtype=np.float32)).to(self.device)
        if self.settings.spoil and model.training:
            model[0].weight.data[0, 0] += 1
        outputs = model(inputs) - inputs[:, :8]
        if self.settings.pool:
            outputs = torch.nn.functional.adaptive_avg_pool2d(outputs[None], (5, 3))
        return outputs.square().mean()

    def evaluate(self, model: Any, traits: Any) -> dict[str, float]:
        return {"loss": float(self.loss(model, traits, np.random.default_rng(0)))}


class Small(SetStack):
    def build(self) -> torch.nn.Module:
        nn = torch.nn
        return nn.Sequential(
            nn.Linear(8, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 1)
        )

    def draw_batch(self, traits: Any, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal((32, 8), dtype=np.float32)

    def batch_loss(self, model: Any, batch: torch.Tensor) -> torch.Tensor:
        return (model(batch)[:, 0] - batch.sin().sum(1)).square().mean()

    def evaluation_batches(self) -> list[np.ndarray]:
        return [self.draw_batch({}, np.random.default_rng(0))]


class Recurrent(Small):
    """Alone, a GPU gives it to cuDNN."""

    def build(self) -> torch.nn.Module:
        return torch.nn.LSTM(1, 8, 2, batch_first=True)

    def batch_loss(self, model: Any, batch: torch.Tensor) -> torch.Tensor:
        return (model(batch[..., None])[0][:, -1] - batch.tanh()).square().mean()
