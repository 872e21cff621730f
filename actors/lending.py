"""A checkpoint on its way from one lineage actor to another.

Its tensors travel as NumPy arrays, which Ray maps from shared memory. It would pickle torch's.
"""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import ray
import torch
from ray.exceptions import ObjectStoreFullError, OutOfDiskError, RayError

from evo.engine.checkpoints import Loan
from evo.storage.model_state import Tensors
from evo.storage.weights import Checkpoint, raw_bytes

_SMALL_BYTES = 2**20
"""A smaller checkpoint goes within the answer itself."""

Arrays = dict[str, tuple[np.ndarray, torch.dtype, tuple[int, ...]]]


@dataclass(frozen=True)
class _Parcel:
    without_tensors: Checkpoint
    weights: Arrays
    optimizer: Arrays


def offer(loan: Loan) -> object:
    if not isinstance(loan, Checkpoint):
        return loan
    parcel = _Parcel(replace(loan, weights={}, optimizer={}), _arrays(loan.weights), _arrays(loan.optimizer))
    try:
        return parcel if loan.nbytes < _SMALL_BYTES else ray.put(parcel)
    except (ObjectStoreFullError, OutOfDiskError):  # The borrower reads the store.
        return None


def borrow(lender: Any, ticket: int) -> Loan:
    """None if there is no lender, or it is lost. One that is frozen is lost once its monitor has ended it."""
    if lender is None:
        return None
    try:
        offered = ray.get(lender.lend.remote(ticket))
        parcel = ray.get(offered) if isinstance(offered, ray.ObjectRef) else offered
    except RayError:
        return None
    if not isinstance(parcel, _Parcel):
        return parcel if isinstance(parcel, str) else None
    return replace(
        parcel.without_tensors,
        weights=_tensors(parcel.weights),
        optimizer=_tensors(parcel.optimizer),
        is_mapped=True,
    )


def _arrays(tensors: Tensors) -> Arrays:
    return {name: (raw_bytes(t).numpy(), t.dtype, tuple(t.shape)) for name, t in tensors.items()}


def _tensors(arrays: Arrays) -> Tensors:
    with warnings.catch_warnings(action="ignore"):  # They are read-only, as every checkpoint is.
        return {
            name: torch.from_numpy(raw).view(dtype).view(shape)
            if raw.size
            else torch.empty(shape, dtype=dtype)
            for name, (raw, dtype, shape) in arrays.items()
        }
