"""Batches of small matrix products in C, where a trial shows that this gives the very bits of torch's.

torch's BLAS, MKL, leaves AVX-512 unused on AMD's processors. As the bits are equal, nothing of a run depends
on whether a worker has this library.
"""

import ctypes
import math
from collections.abc import Callable
from ctypes import c_bool, c_float, c_ssize_t, c_void_p
from functools import cache, lru_cache, partial

import torch
from torch import Tensor

from evo import compiled
from evo.organisms.stacking.layouts import Layout, drawn, layout_of

_LEAST_ROWS, _MOST_TERMS = 8, 256
_MOST_CELLS = 2**16
"""Of one product. A larger one gains little."""
_ANY_FACTOR = 0.7
_TRIED_MATRICES = 64
"""A BLAS may sum one corner of each in another order, which leaves up to three in four such numbers equal."""


class _Form(ctypes.Structure):
    _fields_ = (("sizes", c_ssize_t * 4), ("steps", c_ssize_t * 6), ("is_fused", c_bool))


def bmm_into(left: Tensor, right: Tensor, out: Tensor) -> Callable[[], object]:
    """A call that does `torch.bmm` on what these tensors then hold."""
    in_torch = partial(torch.bmm, left, right, out=out)
    if not (_is_plain(out) and out.is_contiguous() and (form := _form_for(left, right, None))):
        return in_torch

    def looks() -> list[object]:
        """To set a tensor's `data` may change them."""
        return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in (left, right, out)]

    tried = looks()
    return lambda: _multiply(form, None, 1, left, right, out) if looks() == tried else in_torch()


def baddbmm(start: Tensor, left: Tensor, right: Tensor, *, alpha: float = 1) -> Tensor:
    """As torch's, where no gradient is wanted."""
    fits = start.shape == (left.shape[1], right.shape[2]) and _is_plain(start) and start.is_contiguous()
    if (
        fits
        and 2**-100 < alpha < 2**100
        and (form := _form_for(left, right, 1 if alpha == 1 else _ANY_FACTOR))
    ):
        return _multiply(form, start, alpha, left, right, left.new_empty(len(left), *start.shape))
    return torch.baddbmm(start, left, right, alpha=alpha)


@cache
def library() -> ctypes.CDLL | None:
    """None where this processor cannot run it."""
    if (found := compiled.library("evo.organisms.stacking._products")) is None:
        return None
    found.can_run.restype = c_bool
    if not found.can_run():
        return None
    found.is_amd.restype = found.is_flushing.restype = c_bool
    found.multiply.argtypes = (ctypes.POINTER(_Form), c_void_p, c_float, c_void_p, c_void_p, c_void_p)
    return found


def is_quicker() -> bool:
    """With more threads, torch shares a batch out."""
    found = library()
    return bool(
        found and found.is_amd() and torch.backends.mkl.is_available() and torch.get_num_threads() == 1
    )


def _loaded() -> ctypes.CDLL:
    found = library()
    assert found is not None
    return found


def _is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds its values, as float32."""
    is_usual = type(tensor) is Tensor and tensor.is_cpu and tensor.dtype is torch.float32
    return is_usual and not (tensor.is_neg() or tensor._is_zerotensor())


def _form_for(left: Tensor, right: Tensor, alpha: float | None) -> _Form | None:
    """`alpha` is None for a product that is added to nothing."""
    if not (is_quicker() and _is_plain(left) and _is_plain(right)):
        return None
    if _loaded().is_flushing() or torch.is_autocast_enabled("cpu"):
        return None
    precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    return _proven(layout_of(left), layout_of(right), alpha, precision)


@lru_cache(1024)
def _proven(left: Layout, right: Layout, alpha: float | None, precision: str) -> _Form | None:
    """torch's `precision` is here for the cache. MKL fuses no operations in a narrow product."""
    (count, rows, terms), columns = left[0], right[0][2]
    is_small = rows >= _LEAST_ROWS and 0 < terms <= _MOST_TERMS and 0 < rows * columns <= _MOST_CELLS
    if not (count and is_small and right[0][:2] == (count, terms) and 1 in right[1][1:]):
        return None
    forms = (_Form((count, rows, terms, columns), (*left[1], *right[1]), fused) for fused in (True, False))
    return next((form for form in forms if _agrees(form, left, right, alpha)), None)


def _agrees(form: _Form, left: Layout, right: Layout, alpha: float | None) -> bool:
    generator = torch.Generator().manual_seed(0)
    # The last trial's products are too small for a float, and show what becomes of the sign of 0.
    for scale in [1.0] * math.ceil(_TRIED_MATRICES / left[0][0]) + [2.0**-90]:
        a, b = (drawn(layout, torch.float32, generator, scale) for layout in (left, right))
        if alpha is None:
            start, theirs = None, torch.bmm(a, b)
        else:
            start = drawn(layout_of(a.new_empty(a.shape[1], b.shape[2])), torch.float32, generator, scale**2)
            theirs = torch.baddbmm(start, a, b, alpha=alpha)
        ours = _multiply(form, start, 1 if alpha is None else alpha, a, b, a.new_empty(theirs.shape))
        if not torch.equal(ours.view(torch.int32), theirs.view(torch.int32)):
            return False
    return True


def _multiply(
    form: _Form, start: Tensor | None, alpha: float, left: Tensor, right: Tensor, out: Tensor
) -> Tensor:
    added = None if start is None else start.data_ptr()
    _loaded().multiply(form, added, alpha, left.data_ptr(), right.data_ptr(), out.data_ptr())
    return out
