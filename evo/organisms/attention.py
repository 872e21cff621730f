"""Attention over short sequences on a CPU, without gradients. torch's own kernel sums along short rows."""

import math

import torch
from torch import Tensor
from torch.nn import functional

WIDEST = 2.0**80
"""Of a softmax's denominator, and of its inverse. Within that, no largest score need be subtracted."""
_BLOCK = 64
"""torch takes the powers that are left over from whole vectors with another function."""


def factor_of(size: int, scale: float | None) -> float:
    """Of the scores, for torch's exp2, which is twice as fast as its exp."""
    return (size**-0.5 if scale is None else float(scale)) * math.log2(math.e)


def turned_attention(
    query: Tensor, key: Tensor, value: Tensor, *, is_causal: bool, scale: float | None = None
) -> Tensor:
    """[head, feature, place] from three of [head, place, feature].

    Scores are [key, query], so that sums run over whole vectors. `value` may end in a feature of ones. The
    denominators are then part of its product, whose order of terms stacking/c/attention.c can follow.
    """
    heads, places, size = query.shape
    count = heads * places**2
    blocks = query.new_empty(count + -count % _BLOCK)
    odds = blocks[:count].view(heads, places, places)
    # Both products are added to something, as MKL is slow at clearing small matrices on AMD's processors.
    future = query.new_full((places, places), -math.inf if is_causal else 0).tril_(-1)
    torch.baddbmm(future, key, query.mT, alpha=factor_of(size, scale), out=odds)
    blocks.exp2_()
    heard = torch.baddbmm(value.new_zeros(value.shape[2], places), value.mT, odds)
    totals = heard[:, size:] if value.shape[2] > size else odds.sum(1, keepdim=True)
    least, most = map(float, totals.aminmax())
    if 1 / WIDEST < least <= most < WIDEST:
        return heard[:, :size] / totals
    query, key, value = (
        query[None],
        key[None],
        value[None, ..., :size],
    )  # torch's fused kernel takes four axes.
    return functional.scaled_dot_product_attention(query, key, value, is_causal=is_causal, scale=scale)[0].mT
