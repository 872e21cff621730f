"""microgpt in torch, for any device. Several individuals train at once, each exactly as if it were alone."""

import copy
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evo.config import Optimizer
from evo.organisms import distillation
from evo.organisms.interface import Life
from evo.organisms.microgpt.kernel import Draw, Sequences, batches
from evo.organisms.microgpt.model import PADDING, MicroGPT, logits, token_losses
from evo.trainers.optimizers import MOMENTS, step_adamw, weight_decay
from evo.trainers.process import on_threads

# Sequences per evaluation batch. On a CPU, larger ones outgrow the cache and are slower.
_BATCH = {"cpu": 48, "cuda": 4096}
_MOST_STACKED = 2**18
"""Parameters. On a CPU, a larger model gains nothing by a stack."""


class TorchKernel:
    def __init__(
        self,
        device: torch.device,
        heartbeat: Callable[[], None],
        rows: int = 1,
        imitation: float = 0,
    ) -> None:
        """A stack of fewer than `rows` lives is filled up with stand-ins. `imitation` is for one life."""
        self._device, self._heartbeat, self._rows, self._imitation = device, heartbeat, rows, imitation

    def train(self, lives: Sequence[Life], adam: Optimizer, draw: Draw) -> None:
        """A CPU's threads split a stack by its size, which changes the rounding. So they get lone lives."""
        if self._device.type != "cpu":
            self._train_stack(lives, adam, draw)
        elif sum(weight.numel() for weight in lives[0].model.weights) > _MOST_STACKED:
            for life in lives:
                self._train_stack([life], adam, draw)
        else:
            with on_threads(1):
                self._train_stack(lives, adam, draw)

    def _train_stack(self, lives: Sequence[Life], adam: Optimizer, draw: Draw) -> None:
        if (spare := self._rows - len(lives)) > 0:
            lives = [*lives, *[copy.deepcopy(lives[0])] * spare]
        stack = Stack(lives, adam)
        for batch in zip(*(batches(life, draw) for life in lives), strict=True):
            sequences, rates = (np.stack(parts, 1) for parts in zip(*batch, strict=True))
            for step_sequences, step_rates in zip(self._tensor(sequences), rates.tolist(), strict=True):
                stack.backward(step_sequences, self._imitation)
                stack.update(step_rates)
                self._heartbeat()
        stack.hand_back()

    @torch.no_grad()
    def losses(self, model: MicroGPT, sequences: Sequences) -> NDArray[np.float64]:
        """Sequences of like length go together, so that little padding is computed."""
        if sequences.ndim == 3:
            return np.stack([self.losses(model, group) for group in sequences])
        weights = [weight[None] for weight in model.weights]
        lengths = (sequences != PADDING).sum(1)
        losses = np.zeros((len(sequences), sequences.shape[1] - 1))
        order = np.argsort(lengths, kind="stable")
        for batch in np.array_split(order, -(-len(order) // _BATCH[self._device.type])):
            length = lengths[batch[-1]]
            tokens = self._tensor(sequences[batch, :length])
            own = token_losses(weights, model.heads, tokens[None], model.active)[0]
            losses[batch, : length - 1] = own.cpu().numpy()
            self._heartbeat()
        return losses

    @torch.no_grad()
    def predictions(self, model: MicroGPT, sequences: Sequences) -> NDArray[np.float32]:
        batches = self._tensor(sequences[:, :-1]).split(4 * _BATCH[self._device.type])
        return torch.cat([model(batch) for batch in batches]).softmax(-1).cpu().numpy()

    def _tensor(self, tokens: Sequences) -> Tensor:
        return torch.from_numpy(tokens).to(self._device, torch.long)


class Stack:
    """The weights and Adam's moments of several lives, as rows [individual, parameter]."""

    def __init__(self, lives: Sequence[Life], adam: Optimizer) -> None:
        self._lives, self._adam = lives, adam
        self._heads, self._active = lives[0].model.heads, lives[0].model.active
        self._shapes = [weight.shape for weight in lives[0].model.weights]
        self._sizes = [shape.numel() for shape in self._shapes]
        self._weights = torch.stack(
            [torch.cat([w.detach().flatten() for w in life.model.weights]) for life in lives]
        )
        self._gradients = torch.zeros_like(self._weights)
        self._moments = [self._inherited(name, self._weights[0]) for name in MOMENTS]
        self._steps = self._inherited("step", self._weights[0, 0])
        self._leaves = [view.requires_grad_() for view in self._views(self._weights)]
        self._decays = [weight_decay(life.traits, adam) for life in lives]
        self._rows = [list(table) for table in (self._weights, self._gradients, *self._moments, self._steps)]

    def backward(self, sequences: Tensor, imitation: float = 0) -> None:
        """Finds the gradient of each individual's mean loss on its row of `sequences`."""
        counts = (sequences[:, 1:] != PADDING).sum(1)
        if imitation:
            (life,), given = self._lives, sequences[:, :-1]
            own = logits(self._leaves, self._heads, given[None], self._active)[0, 0]
            taught = (teacher(given)[0] for teacher in life.teachers)
            losses = distillation.token_losses(own, sequences[0, 1:], taught, imitation).sum() / counts
        else:
            losses = (
                token_losses(self._leaves, self._heads, sequences[:, None], self._active).sum((1, 2)) / counts
            )
        # The sum, not the mean: an individual's gradient must not depend on the size of its stack.
        gradients = torch.autograd.grad(losses.sum(), self._leaves)
        torch.cat([gradient.flatten(1) for gradient in gradients], 1, out=self._gradients)

    def update(self, rates: Sequence[float]) -> None:
        """One AdamW step. Individuals that share a rate and a decay share a call of the fused kernel."""
        adam = self._adam
        if adam.clip_norm:
            for gradient in self._rows[1]:
                gradient *= (adam.clip_norm / (gradient.norm() + 1e-6)).clamp(max=1)
        groups: dict[tuple[float, float], list[int]] = {}
        for index, key in enumerate(zip(rates, self._decays, strict=True)):
            groups.setdefault(key, []).append(index)
        for (rate, decay), members in groups.items():
            step_adamw([[rows[index] for index in members] for rows in self._rows], rate, decay, adam)

    def hand_back(self) -> None:
        """Write the results into the lives."""
        for index, life in enumerate(self._lives):
            for weight, stacked in zip(life.model.weights, self._leaves, strict=True):
                weight.detach().copy_(stacked.detach()[index])
            if self._adam.inherit:
                tables = zip((*MOMENTS, "step"), (*self._moments, self._steps), strict=True)
                life.optimizer_state = {name: table[index].clone() for name, table in tables}

    def _inherited(self, name: str, like: Tensor) -> Tensor:
        fresh = torch.zeros_like(like)
        return torch.stack([life.optimizer_state.get(name, fresh).to(like.device) for life in self._lives])

    def _views(self, table: Tensor) -> list[Tensor]:
        parts = table.split(self._sizes, 1)
        return [part.detach().view(-1, *shape) for part, shape in zip(parts, self._shapes, strict=True)]
