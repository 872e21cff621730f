"""An evaluation's self-attention with narrow heads: in torch with its scores turned, or the same in C."""

import ctypes
from ctypes import c_bool, c_float, c_ssize_t, c_void_p

import torch
from torch import Tensor

from evo import compiled
from evo.organisms.attention import WIDEST, factor_of, turned_attention
from evo.organisms.stacking import native
from evo.organisms.stacking.native import LEAST_ROWS, MOST_TERMS, is_plain
from evo.organisms.stacking.trials import (
    Layout,
    Verdicts,
    drawn,
    has_same_bits,
    layout_to_try,
    scales_of_rounds,
)

_MOST_FEATURES = 16


class _Attention(ctypes.Structure):
    _fields_ = (
        ("sizes", c_ssize_t * 4),
        ("steps", c_ssize_t * 12),
        ("exp2", c_void_p),
        ("widest", c_float),
        ("is_causal", c_bool),
        ("scales_queries", c_bool),
    )


def attention(query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float | None) -> Tensor:
    """Of three tensors [sequence, head, place, feature] of one shape, whose features are neighbours."""
    parts, factor = (query, key, value), factor_of(query.shape[3], scale)
    is_usual = (
        2**-100 < factor < 0.999 or 1.001 < factor < 2**100
    )  # A BLAS may have its own ways for 0 and 1.
    if is_usual and (conditions := native.conditions()) and all(map(is_plain, parts)):
        form = _proven(tuple(map(layout_to_try, parts)), bool(is_causal), conditions)
        if form and (found := _in_c(form, factor, *parts)) is not None:
            return found
    return _in_torch(*parts, is_causal, scale)


def _in_torch(query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float | None) -> Tensor:
    queries, keys, values = (tensor.permute(2, 0, 1, 3) for tensor in (query, key, value))
    with_ones = values.new_ones(*values.shape[:3], values.shape[3] + 1)
    with_ones[..., :-1] = values
    by_head = (tensor.contiguous().flatten(1, 2).transpose(0, 1) for tensor in (queries, keys, with_ones))
    found = turned_attention(*by_head, is_causal=is_causal, scale=scale)
    return torch.empty_like(query).copy_(found.mT.unflatten(0, query.shape[:2]))


def _in_c(form: _Attention, factor: float, query: Tensor, key: Tensor, value: Tensor) -> Tensor | None:
    """None where `turned_attention` would leave it to torch's own kernel."""
    out = torch.empty_like(query)
    places = query.data_ptr(), key.data_ptr(), value.data_ptr(), out.data_ptr()
    return out if native.loaded().attend(ctypes.byref(form), factor, *places) else None


@Verdicts
def _proven(layouts: tuple[Layout, ...], is_causal: bool, conditions: native.Conditions) -> _Attention | None:
    """What C needs for such heads, if it gives their bits."""
    exp2 = getattr(compiled.library("torch._C"), "Sleef_exp2f16_u10avx512f", None)  # torch's own.
    sequences, heads, places, size = shape = layouts[0][0]
    if exp2 is None or not (LEAST_ROWS <= places <= MOST_TERMS and LEAST_ROWS <= size <= _MOST_FEATURES):
        return None

    def tried(scales_queries: bool) -> _Attention | None:
        generator = torch.Generator().manual_seed(0)
        for first, second in scales_of_rounds(sequences * heads):
            query, key = (drawn(layout, torch.float32, generator) for layout in layouts[:2])
            # The odds are near 1, so the values take both scales. 2**36 keeps the smallest from being 0.
            parts = query, key, drawn(layouts[2], torch.float32, generator, first * second * 2**36)
            theirs = _in_torch(*parts, is_causal, None)
            steps = tuple(step for tensor in (*parts, theirs) for step in tensor.stride()[:3])
            form = _Attention(
                tuple(shape), steps, ctypes.cast(exp2, c_void_p), WIDEST, is_causal, scales_queries
            )
            ours = _in_c(form, factor_of(size, None), *parts)
            if theirs.stride(3) != 1 or ours is None or not has_same_bits(ours, theirs):
                return None
        return form

    return tried(scales_queries=True) or tried(scales_queries=False)
