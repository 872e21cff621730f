"""Trying a matrix product on random numbers. Where they lie decides in which order a BLAS sums them."""

import math
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import torch
from torch import Tensor

Layout = tuple[torch.Size, tuple[int, ...], int]
"""Shape, strides and offset."""
Verdict = TypeVar("Verdict")

_LINE_BYTES = 64
_MOST_CASES = 256
_TRIED_MATRICES = 64
"""A BLAS may sum one corner of each in another order, which leaves up to three in four such numbers equal."""


class Verdicts(Generic[Verdict]):
    """A trial's, for the first cases that come. Later ones get None, as each costs a hundred products."""

    def __init__(self, trial: Callable[..., Verdict | None]) -> None:
        self._trial = trial
        self.known: dict[Hashable, Verdict | None] = {}

    def __call__(self, *case: Hashable) -> Verdict | None:
        if len(self.known) < _MOST_CASES and case not in self.known:
            self.known[case] = self._trial(*case)
        return self.known.get(case)


def layout_of(tensor: Tensor) -> Layout:
    return tensor.shape, tensor.stride(), int(tensor.storage_offset())


def layout_to_try(tensor: Tensor) -> Layout:
    """With its offset in a cache line, so that the slices of one table are few cases."""
    return tensor.shape, tensor.stride(), tensor.data_ptr() % _LINE_BYTES // tensor.itemsize


def scales_of_rounds(matrices: int) -> list[tuple[float, float]]:
    """Of both factors, in each round of so many. The last two show the signs of sums that come to zero."""
    return [(1.0, 1.0)] * math.ceil(_TRIED_MATRICES / matrices) + [(2.0**-90, 2.0**-90), (0.0, -0.0)]


def has_same_bits(ours: Tensor, theirs: Tensor) -> bool:
    return torch.equal(ours.view(torch.int32), theirs.view(torch.int32))


def drawn(layout: Layout, dtype: torch.dtype, generator: torch.Generator, scale: float = 1) -> Tensor:
    """The memory between its elements, which may be a stack's other weights, stays untouched."""
    shape, strides, offset = layout
    count = offset + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True)) + 1
    # torch.empty would fill it if deterministic algorithms are on.
    storage = torch.UntypedStorage(count * dtype.itemsize, device="cpu")
    memory = torch.empty(0, dtype=dtype, device="cpu").set_(storage)
    distinct = [size if stride else 1 for size, stride in zip(shape, strides, strict=True)]
    numbers = torch.randn(distinct, generator=generator, dtype=dtype, device="cpu")
    numbers = numbers.mul_(scale) if scale else numbers.fill_(scale)
    return memory.as_strided(distinct, strides, offset).copy_(numbers).as_strided(shape, strides, offset)
