"""Small matrix products in C: a recorded step's batches of them, and an evaluation's linear layers."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_bool, c_float, c_ssize_t
from functools import cache, partial

import torch
from torch import Tensor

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

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]

# Of one product. A larger one gains little.
_MOST_CELLS, _MOST_LINEAR_CELLS = 2**16, 2**18


class _Form(ctypes.Structure):
    _fields_ = (("sizes", c_ssize_t * 4), ("steps", c_ssize_t * 6), ("is_fused", c_bool), ("zero", c_float))


def bmm_into(left: Tensor, right: Tensor, out: Tensor) -> Callable[[], object]:
    """A call that does `torch.bmm` on what these tensors then hold."""
    in_torch = partial(torch.bmm, left, right, out=out)
    if not (
        (conditions := native.conditions()) and all(map(is_plain, (left, right, out))) and out.is_contiguous()
    ):
        return in_torch
    if native.is_intel() and right.stride(2) == 1:  # There MKL is slow only with a transposed right factor.
        return in_torch
    if not (form := _proven_bmm(layout_to_try(left), layout_to_try(right), conditions)):
        return in_torch

    def looks() -> list[object]:
        """To set a tensor's `data` may change them."""
        return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in (left, right, out)]

    tried = looks()
    return lambda: _multiply(form, left, right, None, out) if looks() == tried else in_torch()


def linear(usual: Linear, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """What `usual` gives. The shapes must fit, `bias` be contiguous, and no gradient be wanted."""
    if (
        (conditions := native.conditions())
        and is_plain(input)
        and is_plain(weight)
        and (bias is None or is_plain(bias))
        and (
            form := _proven_linear(
                usual, layout_to_try(input), layout_to_try(weight), bias is not None, conditions
            )
        )
    ):
        return _multiply(form, input, weight, bias, input.new_empty(*input.shape[:-1], weight.shape[0]))
    return usual(input, weight, bias)


@Verdicts
def _proven_bmm(left: Layout, right: Layout, conditions: native.Conditions) -> _Form | None:
    (count, rows, terms), columns = left[0], right[0][2]
    if not (count and right[0][:2] == (count, terms) and 1 in right[1][1:]):
        return None

    def agrees(form: _Form) -> bool:
        generator = torch.Generator().manual_seed(0)
        for first, second in scales_of_rounds(count):
            a, b = (
                drawn(left, torch.float32, generator, first),
                drawn(right, torch.float32, generator, second),
            )
            if not has_same_bits(
                _multiply(form, a, b, None, a.new_empty(count, rows, columns)), torch.bmm(a, b)
            ):
                return False
        return True

    forms = _forms((count, rows, terms, columns), (*left[1], *right[1]), _MOST_CELLS)
    return next(filter(agrees, forms), None)


@Verdicts
def _proven_linear(
    usual: Linear, input: Layout, weight: Layout, has_bias: bool, conditions: native.Conditions
) -> _Form | None:
    (columns, terms), (across, down) = weight[:2]
    # With other strides, even of an axis of size 1, torch's way depends on the weight's requires_grad.
    if 1 not in (across, down) or input[1] != torch.empty(input[0], device="meta").stride():
        return None

    def agrees(form: _Form) -> bool:
        generator = torch.Generator().manual_seed(0)
        given = cache(lambda scale: drawn(input, torch.float32, generator, scale))  # New weights are enough.
        for first, second in scales_of_rounds(1):
            x, w = given(first), drawn(weight, torch.float32, generator, second)
            bias = (
                drawn((weight[0][:1], (1,), 0), torch.float32, generator, first * second)
                if has_bias
                else None
            )
            theirs = usual(x, w, bias)
            if not has_same_bits(_multiply(form, x, w, bias, x.new_empty(theirs.shape)), theirs):
                return False
        return True

    forms = _forms(
        (1, input[0][:-1].numel(), terms, columns), (0, terms, 1, 0, down, across), _MOST_LINEAR_CELLS
    )
    return next(filter(agrees, forms), None)


def _forms(sizes: Sequence[int], steps: Sequence[int], most_cells: int) -> Iterator[_Form]:
    """MKL fuses no operations in a narrow product, and oneDNN keeps the sign of a sum that underflows."""
    _, rows, terms, columns = sizes
    if rows >= LEAST_ROWS and 0 < terms <= MOST_TERMS and 0 < rows * columns <= most_cells:
        yield from (_Form(sizes, steps, *way) for way in ((True, 0.0), (True, -0.0), (False, 0.0)))


def _multiply(form: _Form, left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    added = None if bias is None else bias.data_ptr()
    native.loaded().multiply(ctypes.byref(form), left.data_ptr(), right.data_ptr(), added, out.data_ptr())
    return out
