"""For Ray Tune: microgpt as one would write it in PyTorch, one model at a time, with fused Adam."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from benchmarking.work import EVALUATED, INIT_SD, NOISE, RATE, STEPS
from evo.organisms.microgpt.kernel import Sequences
from evo.organisms.microgpt.model import CONTEXT, PADDING
from evo.organisms.microgpt.tasks import Task

WIDTH, HEADS, LAYERS = 32, 4, 2


def _normalised(x: Tensor) -> Tensor:
    return functional.rms_norm(x, (WIDTH,), eps=1e-5)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_in = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.attention_out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp_in = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.mlp_out = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        mixed = self.attention_in(_normalised(x)).unflatten(-1, (3, HEADS, -1))
        query, key, value = mixed.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp_out(self.mlp_in(_normalised(x)).relu()))


class Plain(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, WIDTH)
        self.positions = nn.Parameter(torch.empty(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Linear(WIDTH, vocabulary, bias=False)
        for weight in self.parameters():
            nn.init.normal_(weight, std=INIT_SD)

    def forward(self, sequences: Tensor) -> Tensor:
        """The loss of each token after the first."""
        x = _normalised(self.tokens(sequences[:, :-1]) + self.positions[: sequences.shape[1] - 1])
        logits = self.head(self.blocks(x)).flatten(0, 1)
        return functional.cross_entropy(logits, sequences[:, 1:].flatten(), reduction="none").view(len(x), -1)

    def learn(self, sequences: Sequences) -> None:
        optimizer = torch.optim.AdamW(self.parameters(), RATE, weight_decay=0, fused=True)
        for sequence in sequences:
            self(torch.from_numpy(sequence[sequence != PADDING]).long()[None]).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    @torch.inference_mode()
    def losses(self, sequences: Sequences) -> NDArray[np.float64]:
        rows = torch.tensor(sequences, dtype=torch.long).flatten(0, -2)
        batches = rows.split(50)  # Larger ones outgrow the cache.
        return torch.cat([self(batch) for batch in batches]).view(*sequences.shape[:-1], -1).double().numpy()

    def develop(self, task: Task, alpha: float, rng: np.random.Generator) -> float:
        """One individual's work in a generation. Returns its risk."""
        self.learn(task.draw({"alpha": alpha}, rng, STEPS))
        for weight in self.parameters():
            weight.detach().add_(torch.randn_like(weight), alpha=NOISE)
        return task.evaluate(self.losses, EVALUATED // 2)["loss"]


@dataclass(frozen=True)
class Subject:
    """For Ray Tune."""

    task: Task

    def build(self) -> tuple[Plain, None]:
        return Plain(self.task.vocabulary), None

    def develop(self, state: tuple[Plain, None], alpha: float, rng: np.random.Generator) -> float:
        return state[0].develop(self.task, alpha, rng)
