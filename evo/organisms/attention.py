"""Attention over short sequences, on a CPU and without gradients.

torch's own kernel sums along rows that are only a few vectors long. Here scores are [key, query], so that
every operation runs on whole vectors of queries.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

LANES = 8
_WIDEST = 2.0**80
"""Of a softmax's denominator, and of its inverse. Within that, no largest score need be subtracted."""


def padded(places: int) -> int:
    return -(-places // LANES) * LANES


def attended(query: Tensor, key: Tensor, value: Tensor, *, is_causal: bool) -> Tensor:
    """[head, feature, place] from three of [head, place, feature]. It is fastest with `padded` queries."""
    heads, places, size = query.shape
    odds = query.new_empty(heads, key.shape[1], places)
    # torch's exp2 is twice as fast as its exp.
    odds.baddbmm_(key, query.mT, beta=0, alpha=size**-0.5 * math.log2(math.e)).exp2_()
    if is_causal:
        odds *= odds.new_ones(odds.shape[1:]).triu_()
    totals = odds.sum(1, keepdim=True)
    least, most = map(float, totals.aminmax())
    if 1 / _WIDEST < least <= most < _WIDEST:
        return torch.bmm(value.mT, odds).div_(totals)
    given = query[None], key[None], value[None]
    return functional.scaled_dot_product_attention(*given, is_causal=is_causal)[0].mT
