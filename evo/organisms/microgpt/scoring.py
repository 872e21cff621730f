"""The model's forward pass in torch, for a CPU and without gradients.

As in the C kernel, activations are [sequence, feature, place], so that norms and softmaxes sum whole vectors
and attention needs no copies. They are reused in place, which keeps them in the cache.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from evo.organisms.microgpt.model import EPSILON, PADDING, MicroGPT

_LANES = 16


class Scorer:
    def __init__(self, model: MicroGPT) -> None:
        self._heads, self._active = model.heads, model.active
        weights = [weight.detach().T.contiguous() for weight in model.weights]
        self._routers = [weights.pop(-layer) for layer in range(model.layers, 0, -1) if model.active]
        self._embedding, self._positions, *self._layers, self._head = weights
        self._memory: dict[str, Tensor] = {}

    def token_losses(self, sequences: Tensor) -> Tensor:
        """The loss [sequence, place - 1] of each token after the first; 0 on padding."""
        given = sequences.shape[1] - 1
        sequences = functional.pad(sequences, (0, -given % _LANES), value=PADDING)
        logits = self._logits(sequences[:, :-1])
        return functional.cross_entropy(logits, sequences[:, 1:], ignore_index=PADDING, reduction="none")[
            :, :given
        ]

    def _logits(self, tokens: Tensor) -> Tensor:
        (count, places), (width, vocabulary), heads = tokens.shape, self._embedding.shape, self._heads
        x, normed, *mixed = self._space("narrow", 5, count, width, places)
        hidden = self._space("wide", count, len(self._layers[2]), places)
        scores = self._space("wide", count * heads, places, places)  # [key, query]
        query, key, value = (part.view(count * heads, -1, places) for part in mixed)
        future = torch.full((places, places), -math.inf).tril(-1)
        scale = (width // heads) ** -0.5 * math.log2(
            math.e
        )  # torch's exp2 is three times as fast as its exp.

        def each(matrix: Tensor) -> Tensor:
            return matrix.expand(count, -1, -1)

        def normalise(out: Tensor) -> Tensor:
            means = torch.mul(x, x, out=normed).sum(1, keepdim=True).div_(width)
            return torch.mul(x, means.add_(EPSILON).rsqrt_(), out=out)

        torch.eq(
            tokens[:, None],
            torch.arange(vocabulary)[:, None],
            out=(chosen := self._space("tokens", count, vocabulary, places)),
        )
        torch.bmm(each(self._embedding), chosen, out=x).add_(self._positions[:, :places])
        normalise(x)
        for first in range(0, len(self._layers), 4):
            attention_in, attention_out, mlp_in, mlp_out = self._layers[first : first + 4]
            normalise(normed)
            for matrix, out in zip(attention_in.chunk(3), mixed, strict=True):
                torch.bmm(each(matrix), normed, out=out)
            torch.baddbmm(future, key.mT, query, alpha=scale, out=scores)
            scores.sub_(scores.amax(1, keepdim=True)).exp2_()
            torch.bmm(value, scores, out=query).div_(scores.sum(1, keepdim=True))
            x.baddbmm_(each(attention_out), mixed[0])
            torch.bmm(each(mlp_in), normalise(normed), out=hidden).relu_()
            if self._routers:
                odds = torch.bmm(each(self._routers[first // 4]), normed).softmax(1)
                odds *= odds.argsort(descending=True, stable=True, dim=1).argsort(1) < self._active
                hidden.unflatten(1, (odds.shape[1], -1)).mul_(odds[:, :, None])
            x.baddbmm_(each(mlp_out), hidden)
        return torch.bmm(each(self._head), x, out=chosen)

    def _space(self, name: str, *shape: int) -> Tensor:
        """All of one name share their memory, unless one needs more than those before it."""
        if len(self._memory.get(name, ())) < (size := math.prod(shape)):
            self._memory[name] = torch.empty(size)
        return self._memory[name][:size].view(shape)
