"""A checkpoint on its way from one lineage actor to another.

Its tensors travel as NumPy arrays, which Ray maps from shared memory. It would pickle torch's.
"""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import ray
import torch
from ray.exceptions import ObjectStoreFullError, OutOfDiskError, RayError

from evo.storage.model_state import Tensors
from evo.storage.stack_files import parsed_layout
from evo.storage.stacks import Stack, gathered, layout_of
from evo.storage.weights import Checkpoint, raw_bytes
from evo.worker.cache import Borrow, Loan
from evo.worker.device import on_host

_SMALL_BYTES = 2**20
"""A smaller checkpoint goes within the answer itself."""
_MOST_AT_ONCE = 64

Arrays = dict[str, tuple[np.ndarray, torch.dtype, tuple[int, ...]]]
_Offers = tuple[dict[int, object], list[tuple[list[int], str, np.ndarray]]]
"""Offers by ticket, and stacks: each with its rows' tickets, its layout's text and its bytes."""


@dataclass(frozen=True)
class _Parcel:
    without_tensors: Checkpoint
    weights: Arrays
    optimizer: Arrays


def offer(loan: Loan) -> object:
    if not isinstance(loan, Checkpoint):
        return loan
    loan = on_host(loan)
    parcel = _Parcel(replace(loan, weights={}, optimizer={}), _arrays(loan.weights), _arrays(loan.optimizer))
    try:
        return parcel if loan.nbytes < _SMALL_BYTES else ray.put(parcel)
    except (ObjectStoreFullError, OutOfDiskError):  # The borrower reads the store.
        return None


def offer_small(loans: Mapping[int, Loan]) -> _Offers:
    """Offer all that are rows of stacks, and the first few small ones of the others."""
    held = {ticket: loan for ticket, loan in loans.items() if isinstance(loan, Checkpoint)}
    small = [ticket for ticket, loan in held.items() if not layout_of(loan) and loan.nbytes < _SMALL_BYTES]
    tickets = list(held)
    rows = [
        ([tickets[index] for index in indices], stack.layout.text, on_host(stack).rows.numpy())
        for indices, stack in gathered(list(held.values()))
    ]
    return {ticket: offer(held[ticket]) for ticket in small[:_MOST_AT_ONCE]}, rows


def borrower(lenders: Mapping[int, Any]) -> Borrow:
    """Return a batch's `Borrow`. Rows and small checkpoints come in one answer from each lender."""
    answers: dict[Any, dict[int, object]] = {}

    def borrow(ticket: int) -> Loan:
        """Return None if the lender is lost. A frozen one is lost once its monitor has ended it."""
        if (lender := lenders.get(ticket)) is None:
            return None
        try:
            if lender not in answers:
                tickets = [key for key, own in lenders.items() if own == lender]
                answers[lender] = _taken(ray.get(lender.lend_small.remote(tickets)))
            offered = answers[lender].get(ticket) or ray.get(lender.lend.remote(ticket))
            return _unpacked(ray.get(offered) if isinstance(offered, ray.ObjectRef) else offered)
        except RayError:
            return None

    return borrow


def _taken(offers: _Offers) -> dict[int, object]:
    by_ticket, stacks = offers
    for tickets, layout, rows in stacks:
        stack = Stack(parsed_layout(layout), torch.from_numpy(rows.copy()))
        by_ticket |= {ticket: stack.member(index) for index, ticket in enumerate(tickets)}
    return by_ticket


def _unpacked(parcel: object) -> Loan:
    if not isinstance(parcel, _Parcel):
        return parcel if isinstance(parcel, str | Checkpoint) else None
    return replace(
        parcel.without_tensors,
        weights=_tensors(parcel.weights),
        optimizer=_tensors(parcel.optimizer),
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
