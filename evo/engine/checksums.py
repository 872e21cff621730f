"""Whether a tensor or an array has changed, at the speed of memory and on any device."""

import zlib
from typing import Any

import numpy as np
import torch

from evo.storage.weights import plain, raw_bytes

Checksum = tuple[object, ...]

_COLUMNS = 509
"""Odd, so that a row's sum shows a flip of every word's top bit; prime, so that no stride matches it."""
_ROW_BYTES = 8 * _COLUMNS
_CACHED_ROWS = 256
_SUMMED_FROM = 2**16


def checksum(given: torch.Tensor | np.ndarray) -> Checksum:
    """torch's own count of changes misses those to `.data`.

    The bytes are laid out as a table of words, whose rows and columns are summed, so that a move shows too.
    """
    raw = _bytes(given)
    if len(raw) < _SUMMED_FROM:
        return given.dtype, given.shape, zlib.crc32(_here(raw).data)
    whole, crc = len(raw) // _ROW_BYTES * _ROW_BYTES, 0
    is_here = isinstance(raw, np.ndarray)
    table = raw[:whole].view(np.int64 if is_here else torch.int64).reshape(-1, _COLUMNS)
    parts = np.split(table, range(_CACHED_ROWS, len(table), _CACHED_ROWS)) if is_here else [table]
    rows, columns = zip(*((part.sum(1), part.sum(0)) for part in parts), strict=True)
    for part in (*rows, sum(columns), raw[whole:]):
        crc = zlib.crc32(_here(part).data, crc)
    return given.dtype, given.shape, crc


def _bytes(given: torch.Tensor | np.ndarray) -> Any:
    """An array, unless they are on a GPU."""
    if isinstance(given, np.ndarray):
        return given.ravel("K").view(np.uint8) if given.nbytes else np.empty(0, np.uint8)
    raw = raw_bytes(given.detach().contiguous() if given.numel() > 1 else plain(given))
    return raw.numpy() if raw.is_cpu else raw.clone() if raw.storage_offset() % 8 else raw


def _here(values: Any) -> np.ndarray:
    return values if isinstance(values, np.ndarray) else values.cpu().numpy()
