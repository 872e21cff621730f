"""Attention over short sequences on a CPU, without gradients. torch's own kernel sums along short rows."""

import math

import torch
from torch import Tensor
from torch.nn import functional

_WIDEST = 2.0**80
"""Of a softmax's denominator, and of its inverse. Within that, no largest score need be subtracted."""


def turned_attention(
    query: Tensor, key: Tensor, value: Tensor, *, is_causal: bool, scale: float | None = None
) -> Tensor:
    """[head, feature, place] from three of [head, place, feature].

    Scores are [key, query], so that sums run over whole vectors.
    """
    heads, places, size = query.shape
    # torch's exp2 is twice as fast as its exp.
    factor = (size**-0.5 if scale is None else float(scale)) * math.log2(math.e)
    odds = query.new_empty(heads, places, places).baddbmm_(key, query.mT, beta=0, alpha=factor).exp2_()
    if is_causal:
        odds.mul_(odds.new_ones(places, places).triu_())
    totals = odds.sum(1, keepdim=True)
    least, most = map(float, totals.aminmax())
    if 1 / _WIDEST < least <= most < _WIDEST:
        return torch.bmm(value.mT, odds).div_(totals)
    query, key, value = query[None], key[None], value[None]  # torch's fused kernel takes four axes.
    return functional.scaled_dot_product_attention(query, key, value, is_causal=is_causal, scale=scale)[0].mT
