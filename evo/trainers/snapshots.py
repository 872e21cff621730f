"""Seeing whether a user's object has changed, quickly and without copying it."""

import io
import logging
import pickle
import random
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from itertools import chain
from pathlib import PurePath
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from pydantic import BaseModel

from evo.trainers.frozen import checksum
from evo.trainers.torch_internals import FLAT_WEIGHTS, MODULE_TENSORS, changes_in_place

Snapshot = list[tuple[object, object]]
"""Values, each with a version that shows its usual changes in place."""

_MOST_ENTRIES = 64
"""Only the length of a longer container is watched."""
_PLAIN = {type(None), bool, int, float, str}
_OPAQUE = (
    type,
    types.FunctionType,
    types.MethodType,
    types.ModuleType,
    BaseModel,
    torch.Tensor,
    PurePath,
    logging.Logger,
)
_VERSIONS: dict[tuple[type, ...], Callable[[Any], object]] = {
    (torch.Tensor,): changes_in_place,
    (torch.Generator,): lambda generator: generator.get_state().numpy().tobytes(),
    (np.ndarray,): lambda array: array.tobytes() if array.size <= _MOST_ENTRIES else None,
    (np.random.Generator, np.random.RandomState, random.Random): pickle.dumps,
    (list, dict, set, deque): len,
}
_CACHED: WeakKeyDictionary[type, frozenset[str]] = WeakKeyDictionary()
"""The cached properties of each class. It is weak, as torch makes a class for each parametrized module."""


def snapshot(owner: object, depth: int = 0) -> Snapshot:
    """Note an object's attributes, and this many levels into them. Cached properties are left out."""
    kind = type(owner)
    if kind not in _CACHED:
        _CACHED[kind] = frozenset(n for n in dir(kind) if isinstance(getattr(kind, n, None), cached_property))
    state: Any = object.__getstate__(owner) or {}
    if isinstance(state, tuple):  # It has slots.
        state = {**(state[0] or {}), **state[1]}
    return snapshot_of([value for name, value in state.items() if name not in _CACHED[kind]], depth)


def model_snapshot(
    model: torch.nn.Module, organism: object, without: Collection[str] = ()
) -> dict[str, object]:
    """Return a value for each attribute of each module, which differs after any change to it.

    Hooks count as attributes. Of a module's parameters and buffers, only the names count.
    """
    registered = set(map(id, chain(model.parameters(), model.buffers())))

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: object) -> object:
            if isinstance(part, torch.Tensor) and id(part) not in registered:
                return repr(checksum(part))
            is_code = isinstance(part, type | types.FunctionType | types.ModuleType)
            return (
                id(part)
                if is_code or part is organism or id(part) in modules or id(part) in registered
                else None
            )

    def noted(key: str, value: Any) -> object:
        if key in MODULE_TENSORS:
            return [name for name, tensor in value.items() if tensor is not None]
        if type(value) in _PLAIN or (isinstance(value, dict | set) and not value):
            return repr(value)
        try:
            Pickler(file := io.BytesIO()).dump(value)
        except Exception:  # A model with a blueprint could be pickled when it was new.
            return object()
        return file.getvalue()

    modules = set(map(id, model.modules()))
    return {
        f"{prefix}.{key}".lstrip("."): noted(key, value)
        for prefix, module in model.named_modules()
        for key, value in vars(module).items()
        if key not in FLAT_WEIGHTS and not (without and f"{prefix}.{key}".lstrip(".") in without)
    }


def is_same(before: Snapshot, now: Snapshot) -> bool:
    return len(before) == len(now) and all(
        (old is new or (type(old) is type(new) in _PLAIN and old == new)) and old_version == new_version
        for (old, old_version), (new, new_version) in zip(before, now, strict=True)
    )


def snapshot_of(values: Iterable[Any], depth: int = 0) -> Snapshot:
    noted: Snapshot = []
    for value in values:
        if type(value) in _PLAIN:
            noted.append((value, None))
            continue
        version = next((version for kinds, version in _VERSIONS.items() if isinstance(value, kinds)), None)
        noted.append((value, version and version(value)))
        if not depth or isinstance(value, _OPAQUE):
            continue
        if not isinstance(value, list | tuple | dict | deque):
            noted += snapshot(value, depth - 1)
        elif len(value) <= _MOST_ENTRIES:
            noted += snapshot_of(value.values() if isinstance(value, dict) else value, depth - 1)
    return noted
