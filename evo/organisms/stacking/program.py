"""A recording, made ready to be repeated without the Python that ran around its operations.

A repeat works in the very tensors of the recording, as a CUDA graph does. So views need not be made again,
and what is the same at every step stays where it is.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch._ops import OpOverload

from evo.organisms.stacking.calls import call_of
from evo.organisms.stacking.recording import Operation, Recording
from evo.organisms.stacking.stack import Gradients
from evo.organisms.stacking.trials import Layout, drawn, layout_of

_aten = torch.ops.aten
_UNFILLED = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}
_FILLED = {
    *(_aten.zeros_like, _aten.ones_like, _aten.full_like),
    *(_aten.new_zeros, _aten.new_ones, _aten.new_full),
}
"""They take no values from the tensor that they are given."""


class Program:
    def __init__(self, recording: Recording, gradients: Gradients) -> None:
        """`gradients` are those that the recorded block has made."""
        operations = _varying(recording.operations, {_memory(tensor) for tensor in recording.written})
        self._gradients = _straightened(operations, gradients)
        self._calls = [call_of(operation) for operation in operations]

    def run(self) -> Gradients:
        """They come in the same tensors every time."""
        with torch.inference_mode():
            for call in self._calls:
                call()
        return self._gradients


def _varying(operations: Sequence[Operation], written: set[int]) -> list[Operation]:
    """Without those that make constants, such as a causal mask."""
    kept, constant = [], set[int]()
    for operation in operations:
        kind, given = _kind(operation.func), operation.given
        if kind == "unfilled":
            continue
        if kind == "filled" or (kind == "pure" and all(_memory(tensor) in constant for tensor in given)):
            made = {_memory(tensor) for tensor in operation.results}
            if made and made.isdisjoint(written):
                constant |= made
                continue
        kept.append(operation)
    return kept


@cache
def _kind(func: OpOverload) -> str:
    if func.overloadpacket in _UNFILLED | _FILLED:
        return "filled" if func.overloadpacket in _FILLED else "unfilled"
    is_pure = func.namespace == "aten" and torch.Tag.nondeterministic_seeded not in func.tags
    return "pure" if is_pure and not func._schema.is_mutable else "other"


def _straightened(operations: list[Operation], gradients: Gradients) -> Gradients:
    """autograd gives a linear layer's gradient transposed, which takes longer to copy than to compute.

    Where nothing else reads such a product, its factors change places in `operations`.
    """
    products = {
        _memory(own.results[0]): index
        for index, own in enumerate(operations)
        if own.func is _aten.bmm.default
    }
    read = [tensor for operation in operations for tensor in operation.given]
    readers = Counter(_memory(tensor) for tensor in (*read, *gradients) if tensor is not None)
    found = list(gradients)
    for place, gradient in enumerate(gradients):
        if gradient is None or (memory := _memory(gradient)) not in products or readers[memory] > 1:
            continue
        func, (left, right), _, (product,) = operations[products[memory]]
        if layout_of(gradient) == layout_of(product.mT) and _commutes(
            layout_of(left), layout_of(right), product.dtype, torch.get_num_threads()
        ):
            found[place] = straight = product.view(gradient.shape)
            operations[products[memory]] = Operation(func, (right.mT, left.mT), {}, [straight])
    return found


@cache
def _commutes(left: Layout, right: Layout, dtype: torch.dtype, threads: int) -> bool:
    """Whether (AB)ᵀ has the bits of BᵀAᵀ, which is up to the BLAS. Sums of 16 bits would hide their order."""
    if dtype not in (torch.float32, torch.float64):
        return False
    generator = torch.Generator().manual_seed(0)
    trials = (
        (drawn(left, dtype, generator), drawn(right, dtype, generator))
        for _ in range(1 + 256 // max(left[0][1] * right[0][2], 1))
    )
    return all(torch.equal(a.bmm(b).mT, b.mT.bmm(a.mT)) for a, b in trials)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
