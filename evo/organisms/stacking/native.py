"""The C library for stacks. It is used only where a trial shows that it gives the very bits of torch.

So nothing of a run depends on whether a worker has it.
"""

import ctypes
from ctypes import c_bool, c_float, c_void_p
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from evo import compiled

Conditions = tuple[object, ...]
LEAST_ROWS, MOST_TERMS = 8, 256


@cache
def library() -> ctypes.CDLL | None:
    """None where this processor cannot run it."""
    if (found := compiled.library("evo.organisms.stacking._native")) is None:
        return None
    found.can_run.restype = c_bool
    if not found.can_run():
        return None
    found.is_flushing.restype = found.attend.restype = c_bool
    found.multiply.argtypes = (c_void_p,) * 5
    found.attend.argtypes = (c_void_p, c_float, *(c_void_p,) * 4)
    return found


def loaded() -> ctypes.CDLL:
    found = library()
    assert found is not None
    return found


@cache
def is_intel() -> bool:
    """torch's BLAS, MKL, uses AVX-512 only on Intel's. This decides bits, so it must not need C."""
    description = Path("/proc/cpuinfo")
    return description.exists() and "GenuineIntel" in description.read_text()


@cache
def is_quicker() -> bool:
    return bool(library() and torch.backends.mkl.is_available())


def conditions() -> Conditions | None:
    """torch's settings, for which a trial holds. None where C is not to be used."""
    if not is_quicker() or torch.get_num_threads() > 1:
        return None
    if loaded().is_flushing() or torch.is_autocast_enabled("cpu"):
        return None
    return torch.backends.mkldnn.enabled, torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds its values, as float32."""
    is_usual = (
        type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.dtype is torch.float32
    )
    return is_usual and not (tensor.is_neg() or tensor._is_zerotensor())
