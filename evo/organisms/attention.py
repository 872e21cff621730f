"""Attention over short sequences on a CPU, without gradients. torch's own kernel sums along short rows."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

_WIDEST = 2.0**80
"""Of a softmax's denominator, and of its inverse. Within that, no largest score need be subtracted."""


def turned_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    is_causal: bool,
    scale: float | None = None,
    baddbmm: Callable[..., Tensor] = torch.baddbmm,
) -> Tensor:
    """[head, feature, place] from three of [head, place, feature].

    Scores are [key, query], so that sums run over whole vectors.
    """
    places, size = query.shape[1:]
    # torch's exp2 is twice as fast as its exp.
    factor = (size**-0.5 if scale is None else float(scale)) * math.log2(math.e)
    # Both products are added to something, as MKL is slow at clearing small matrices on AMD's processors.
    future = query.new_full((places, places), -math.inf if is_causal else 0).tril_(-1)
    odds = baddbmm(future, key, query.mT, alpha=factor).exp2_()
    totals = odds.sum(1, keepdim=True)
    least, most = map(float, totals.aminmax())
    if 1 / _WIDEST < least <= most < _WIDEST:
        return baddbmm(value.new_zeros(value.shape[2], places), value.mT, odds).div_(totals)
    query, key, value = query[None], key[None], value[None]  # torch's fused kernel takes four axes.
    return functional.scaled_dot_product_attention(query, key, value, is_causal=is_causal, scale=scale)[0].mT
