"""Trying a matrix product on random numbers. Where they lie decides in which order a BLAS sums them."""

import torch
from torch import Tensor

Layout = tuple[torch.Size, tuple[int, ...], int]
"""Shape, strides and offset."""


def layout_of(tensor: Tensor) -> Layout:
    return tensor.shape, tensor.stride(), int(tensor.storage_offset())


def drawn(layout: Layout, dtype: torch.dtype, generator: torch.Generator, scale: float = 1) -> Tensor:
    """The memory between its elements, which may be a stack's other weights, stays untouched."""
    shape, strides, offset = layout
    count = offset + sum(size * stride for size, stride in zip(shape, strides, strict=True)) + 1
    # torch.empty would fill it if deterministic algorithms are on.
    storage = torch.UntypedStorage(count * dtype.itemsize, device="cpu")
    memory = torch.empty(0, dtype=dtype, device="cpu").set_(storage)
    distinct = [size if stride else 1 for size, stride in zip(shape, strides, strict=True)]
    numbers = torch.randn(distinct, generator=generator, dtype=dtype, device="cpu").mul_(scale)
    return memory.as_strided(distinct, strides, offset).copy_(numbers).as_strided(shape, strides, offset)
