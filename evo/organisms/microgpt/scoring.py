"""The model's forward pass in torch, for a CPU and without gradients.

Activations are [prefix, feature], so padding and shared starts cost nothing outside attention.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evo.organisms.attention import turned_attention
from evo.organisms.microgpt.kernel import Sequences
from evo.organisms.microgpt.model import CONTEXT, EPSILON, PADDING, MicroGPT, likeliest, without_routers
from evo.organisms.microgpt.prefixes import Prefixes, batches_of

_BATCH = 72
"""Sequences. More outgrow the cache."""


@torch.inference_mode()
def losses(model: MicroGPT, sequences: Sequences, heartbeat: Callable[[], None]) -> NDArray[np.float64]:
    """As `Kernel.losses`."""
    *groups, length = sequences.shape
    scorer, found = _Scorer(model), np.zeros((sequences.size // length, CONTEXT))
    for batch in _batches(sequences.astype(np.int8).tobytes(), length):
        found[batch.rows, : batch.at.shape[1]] = scorer.token_losses(batch).numpy()
        heartbeat()
    return found[:, : length - 1].reshape(*groups, -1)


@lru_cache(1)
def _batches(tokens: bytes, length: int) -> list[Prefixes]:
    """A generation's individuals are all scored on the same."""
    return batches_of(np.frombuffer(tokens, np.int8).reshape(-1, length), _BATCH)


class _Scorer:
    def __init__(self, model: MicroGPT) -> None:
        self._heads, self._active = model.heads, model.active
        weights, self._routers = without_routers(model.weights, model.active)
        tokens, positions, *self._layers, self._head = weights
        self._embedded = _normalised((tokens[:, None] + positions).flatten(0, 1))
        self._first_mixed = _normalised(self._embedded) @ self._layers[0]
        """The first layer's queries, keys and values depend on a token and its place alone."""

    def token_losses(self, batch: Prefixes) -> Tensor:
        """The loss [sequence, place] of each next token; 0 on padding."""
        x = self._embedded.index_select(0, batch.ends)
        for first in range(0, len(self._layers), 4):
            attention_in, attention_out, mlp_in, mlp_out = self._layers[first : first + 4]
            if first:
                heard = self._attended(_normalised(x) @ attention_in, batch.at)
            else:
                heard = self._attended(self._first_mixed, batch.ends[batch.at])
            by_place = torch.bmm(heard.mT, attention_out.expand(len(heard), -1, -1))
            x += by_place.flatten(0, 1).index_select(0, batch.cells)
            given = _normalised(x)
            hidden = (given @ mlp_in).relu_()
            if self._routers:
                odds = (given @ self._routers[first // 4]).softmax(1)
                odds *= likeliest(odds, self._active, 1)
                hidden.unflatten(1, (odds.shape[1], -1)).mul_(odds[:, :, None])
            x.addmm_(hidden, mlp_out)
        logarithms = (self._head.T @ x.T).log_softmax(0)
        return logarithms[batch.following, batch.at].neg_().masked_fill_(batch.following == PADDING, 0)

    def _attended(self, mixed: Tensor, at: Tensor) -> Tensor:
        """[sequence, feature, place]. Each place has its query, key and value in the row `at` of `mixed`."""
        (count, places), width = at.shape, mixed.shape[1] // 3
        rows = 3 * at.T + torch.arange(3)[:, None, None]
        parts = mixed.view(-1, width).index_select(0, rows.flatten())
        by_head = parts.view(3, places, count * self._heads, -1).transpose(1, 2)
        return turned_attention(*by_head, is_causal=True).reshape(count, width, places)


def _normalised(x: Tensor) -> Tensor:
    means: Tensor = torch.linalg.vector_norm(x, dim=1, keepdim=True).square_().div_(x.shape[1])
    return x * means.add_(EPSILON).rsqrt_()
