"""Seeing whether a user's object has changed, quickly and without copying it."""

import pickle
import random
import types
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from pydantic import BaseModel

Marks = list[tuple[object, object]]
"""Values, each with what shows its usual changes in place."""
Version = Callable[[Any], object]

PLAIN_TYPES = {type(None), bool, int, float, str}
TORCHS_ATTRIBUTES = frozenset(vars(torch.nn.Module()).keys() - {"training"})
"""In which a module keeps its tensors, children and hooks."""
_OPAQUE = (type, types.FunctionType, types.MethodType, types.ModuleType, BaseModel)
MOST_ENTRIES = 64
"""Of a list or a dict whose entries are looked at."""
_VERSIONS: dict[tuple[type, ...], Version] = {
    (torch.Tensor,): lambda tensor: None if tensor.is_inference() else tensor._version,
    (torch.Generator,): lambda generator: generator.get_state().numpy().tobytes(),
    (np.random.Generator, np.random.RandomState, random.Random): pickle.dumps,
    (list, dict, set): len,
}
_KINDS: WeakKeyDictionary[type, tuple[Version | None, bool]] = WeakKeyDictionary()
_FIXED: WeakKeyDictionary[type, frozenset[str]] = WeakKeyDictionary()
"""Both are weak, as torch makes a class for each parametrized module, which holds that module."""


def marks_of(owner: object, depth: int = 0) -> Marks:
    """Of its attributes, and so many levels into them. Cached properties never change, and are left out."""
    kind: type = type(owner)
    if (fixed := _FIXED.get(kind)) is None:
        fixed = _FIXED[kind] = _fixed_names(kind)
    return _marks([value for name, value in vars(owner).items() if name not in fixed], depth)


def is_same(before: Marks, now: Marks) -> bool:
    return len(before) == len(now) and all(
        old is new and was == version for (old, was), (new, version) in zip(before, now, strict=True)
    )


def version_of(value: object) -> object:
    """What shows its usual changes in place."""
    version, _ = _kind(value.__class__)
    return version and version(value)


def _marks(values: Iterable[object], depth: int) -> Marks:
    found: Marks = []
    for value in values:
        if type(value) in PLAIN_TYPES:
            found.append((value, None))
            continue
        version, is_opaque = _kind(value.__class__)  # Unlike `type`, it sees through a proxy.
        found.append((value, version and version(value)))
        if not depth or is_opaque:
            continue
        if isinstance(value, list | tuple | dict) and len(value) <= MOST_ENTRIES:
            found += _marks(value.values() if isinstance(value, dict) else value, depth - 1)
        elif hasattr(value, "__dict__"):
            found += marks_of(value, depth - 1)
    return found


def _kind(own: type) -> tuple[Version | None, bool]:
    """What gives the version of such a value, and whether it is opaque."""
    if (kind := _KINDS.get(own)) is None:
        version = next((version for bases, version in _VERSIONS.items() if issubclass(own, bases)), None)
        kind = _KINDS[own] = version, issubclass(own, _OPAQUE)
    return kind


def _fixed_names(kind: type) -> frozenset[str]:
    """With those in which a module keeps its tensors, children and hooks."""
    cached = (name for name in dir(kind) if isinstance(getattr(kind, name, None), cached_property))
    torchs = TORCHS_ATTRIBUTES if issubclass(kind, torch.nn.Module) else ()
    return frozenset((*cached, *torchs))
