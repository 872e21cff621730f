"""Weight noise: the numbers of NumPy's `standard_normal`, which noise.c draws three times as fast."""

import ctypes
from collections.abc import Callable
from ctypes import c_float, c_size_t, c_uint32, c_void_p
from functools import cache

import numpy as np
import torch

from evo import compiled

Draw = Callable[[np.random.Generator, tuple[int, ...]], torch.Tensor]
_TRIED = 20_000
_AT_ONCE = 2**18
"""For a model of fewer numbers, one draw for all its tensors saves more than it costs in memory."""


class _Ziggurat(ctypes.Structure):
    _fields_ = (("normal", c_void_p), ("widths", c_float * 256), ("limits", c_uint32 * 256))


@torch.no_grad()
def add(tensors: list[torch.Tensor], sigma: float, rng: np.random.Generator) -> None:
    """In place, with the stream's numbers in the tensors' order."""
    sizes = [tensor.numel() for tensor in tensors]
    if 0 < sum(sizes) < _AT_ONCE and all(sizes) and all(map(_is_usual, tensors)):
        drawn = torch._utils._unflatten_dense_tensors(normal(rng, (sum(sizes),)), tensors)
        torch._foreach_add_(tensors, drawn, alpha=sigma)
        return
    for tensor in tensors:
        tensor.add_(normal(rng, tensor.shape).to(tensor), alpha=sigma)


def normal(rng: np.random.Generator, shape: tuple[int, ...]) -> torch.Tensor:
    """In float32 on the CPU. No other thread may use `rng` meanwhile."""
    return (in_c() or _in_numpy)(rng, shape)


@cache
def in_c() -> Draw | None:
    """None without a compiler, or with a NumPy that draws in another way than noise.c expects."""
    library = compiled.library("evo.engine._noise")
    numpys = getattr(compiled.library("numpy.random._generator"), "random_standard_normal_f", None)
    if library is None or numpys is None:
        return None
    ziggurat, spare = ctypes.byref(_Ziggurat(ctypes.cast(numpys, c_void_p))), np.random.PCG64(0)
    library.survey(ziggurat, spare.ctypes.bit_generator)

    def draw(rng: np.random.Generator, shape: tuple[int, ...]) -> torch.Tensor:
        numbers = torch.empty(shape, dtype=torch.float32, device="cpu")
        place, count = c_void_p(numbers.data_ptr()), c_size_t(numbers.numel())
        library.fill(ziggurat, rng.bit_generator.ctypes.bit_generator, place, count)
        return numbers

    ours, theirs = (way(np.random.default_rng(0), (_TRIED,)) for way in (draw, _in_numpy))
    return draw if torch.equal(ours, theirs) else None


def _in_numpy(rng: np.random.Generator, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(rng.standard_normal(shape, np.float32))


def _is_usual(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.nn.Parameter and not tensor.is_neg()
    return is_plain and tensor.is_cpu and tensor.dtype is torch.float32
