"""A stack's gradients in torch, without autograd: the model of model.py.

As in the C kernel, activations are [individual, feature, place]. Norms and softmaxes then sum whole vectors,
and heads need no transposing.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from evo.organisms.microgpt.model import CONTEXT, EPSILON, PADDING, likeliest, without_routers


def gradients_of(weights: Sequence[Tensor], heads: int, sequences: Tensor, active: int = 0) -> list[Tensor]:
    """Of each individual's mean loss on its row of `sequences`."""
    (embedding, positions, *matrices, head), routers = without_routers(weights, active)
    sequences = functional.pad(sequences, (0, CONTEXT + 1 - sequences.shape[1]), value=PADDING)
    one_hot = (sequences[:, None] == torch.arange(embedding.shape[1])[:, None]).to(embedding.dtype)
    given, targets = one_hot[..., :-1], one_hot[..., 1:]
    embedded = _Norm(torch.baddbmm(positions.mT, embedding.mT, given))
    x, parts = embedded.output, list[_Attention | _Perceptron]()
    for layer in range(len(matrices) // 4):
        attention_in, attention_out, mlp_in, mlp_out = matrices[4 * layer : 4 * layer + 4]
        attention = _Attention(x, attention_in, attention_out, heads)
        perceptron = _Perceptron(
            attention.output, mlp_in, mlp_out, routers[layer] if active else None, active
        )
        x, parts = perceptron.output, [*parts, attention, perceptron]

    counted = (sequences[:, None, 1:] != PADDING).to(x.dtype)
    shares = counted / counted.sum(2, keepdim=True).clamp(min=1)
    errors = torch.bmm(head.mT, x).softmax(1).sub_(targets).mul_(shares)
    dense, of_routers, slope = [torch.bmm(x, errors.mT)], list[Tensor](), torch.bmm(head, errors)
    for part in reversed(parts):
        own = part.backward(slope)
        dense, of_routers = own[:2] + dense, own[2:] + of_routers
    slope = embedded.backward(slope, torch.zeros_like(slope)).mT
    return [torch.bmm(given, slope), slope, *dense, *of_routers]


class _Norm:
    def __init__(self, x: Tensor) -> None:
        self._scale = (x * x).sum(1, keepdim=True).div_(x.shape[1]).add_(EPSILON).rsqrt_()
        self.output = x * self._scale

    def backward(self, slope: Tensor, total: Tensor) -> Tensor:
        """Adds the slope at its input to `total`. It uses up `slope`, that at its output."""
        along = (slope * self.output).sum(1, keepdim=True)
        return total.addcmul_(slope.addcmul_(self.output, along, value=-1 / slope.shape[1]), self._scale)


class _Attention:
    def __init__(self, x: Tensor, into: Tensor, out: Tensor, heads: int) -> None:
        (individuals, width, places), self._into, self._out = x.shape, into, out
        self._norm, self._scale = _Norm(x), (width // heads) ** -0.5
        mixed = torch.bmm(into.mT, self._norm.output).view(individuals, 3, -1).transpose(0, 1)
        self._mixed = query, key, value = mixed.reshape(3, individuals * heads, -1, places).unbind()
        future = torch.full((places, places), -math.inf, dtype=x.dtype).tril_(-1)
        scores = torch.baddbmm(future, key.mT, query, alpha=self._scale * math.log2(math.e))  # [key, query]
        scores.sub_(scores.amax(1, keepdim=True)).exp2_()
        self._odds = scores.div_(scores.sum(1, keepdim=True))
        self._attended = torch.bmm(value, self._odds).view(x.shape)
        self.output = torch.baddbmm(x, out.mT, self._attended)

    def backward(self, slope: Tensor) -> list[Tensor]:
        """Its matrices' gradients. `slope`, that at its output, becomes that at its input."""
        (query, key, value), odds = self._mixed, self._odds
        of_out = torch.bmm(self._attended, slope.mT)
        attended = torch.bmm(self._out, slope).view(value.shape)
        along = (attended * self._attended.view(value.shape)).sum(1, keepdim=True)
        scores = torch.bmm(value.mT, attended).sub_(along).mul_(odds).mul_(self._scale)
        parts = torch.bmm(key, scores), torch.bmm(query, scores.mT), torch.bmm(attended, odds.mT)
        mixed = torch.cat([part.view(slope.shape) for part in parts], 1)
        self._norm.backward(torch.bmm(self._into, mixed), slope)
        return [torch.bmm(self._norm.output, mixed.mT), of_out]


class _Perceptron:
    def __init__(self, x: Tensor, into: Tensor, out: Tensor, router: Tensor | None, active: int) -> None:
        self._into, self._out, self._router, self._norm = into, out, router, _Norm(x)
        self._hidden = torch.bmm(into.mT, self._norm.output).relu_()
        if router is not None:
            self._odds = torch.bmm(router.mT, self._norm.output).softmax(1)
            self._gates = (self._odds * likeliest(self._odds, active, 1))[:, :, None]
            self._by_expert(self._hidden).mul_(self._gates)
        self.output = torch.baddbmm(x, out.mT, self._hidden)

    def backward(self, slope: Tensor) -> list[Tensor]:
        """As attention's, and then the router's gradient if it has one."""
        normed, found = self._norm.output, [torch.bmm(self._hidden, slope.mT)]
        hidden = torch.ops.aten.threshold_backward(torch.bmm(self._out, slope), self._hidden, 0)
        if self._router is None:
            at_norm = torch.bmm(self._into, hidden)
        else:
            scores = self._by_expert(hidden * self._hidden).sum(2)
            scores -= self._odds * scores.sum(1, keepdim=True)
            self._by_expert(hidden).mul_(self._gates)
            at_norm = torch.bmm(self._into, hidden).baddbmm_(self._router, scores)
            found.append(torch.bmm(normed, scores.mT))
        self._norm.backward(at_norm, slope)
        return [torch.bmm(normed, hidden.mT), *found]

    def _by_expert(self, hidden: Tensor) -> Tensor:
        return torch.unflatten(hidden, 1, (self._odds.shape[1], -1))
