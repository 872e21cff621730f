"""What a user's object holds, whatever its kind."""

import logging
import random
import types
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from evo.organisms.changes import TORCHS_ATTRIBUTES
from evo.organisms.interface import Organism

SIMPLE = (
    *(type(None), int, float, complex, str, bytes, slice, range, frozenset),
    *(np.generic, torch.dtype, torch.device),
)
ABSENT = object()
_WHOLE = (
    *(*SIMPLE, random.Random),
    *(Tensor, np.ndarray, set, type, types.ModuleType, types.FunctionType, types.MethodType, logging.Logger),
    *(nn.Module, Organism, RemovableHandle, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler),
)


def attributes(module: nn.Module) -> dict[str, Any]:
    """Without its tensors and children."""
    return {key: value for key, value in vars(module).items() if key not in TORCHS_ATTRIBUTES}


def entries(value: object) -> dict[Any, Any] | None:
    """By key, index or attribute. None for what is taken as a whole."""
    if isinstance(value, _WHOLE):
        return None
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    state: Any = object.__getstate__(value)
    if isinstance(state, tuple):  # It has slots.
        return {**(state[0] or {}), **state[1]}
    return dict(state or {}) if hasattr(value, "__dict__") else None


def refill(value: Any, new: dict[Any, Any]) -> None:
    """Gives it these entries."""
    if isinstance(value, dict):
        value.clear()
        for key, entry in new.items():
            value[key] = entry
    elif isinstance(value, list | deque):
        value.clear()
        value.extend(new.values())
    else:
        for key in (entries(value) or {}).keys() - new.keys():
            object.__delattr__(value, key)
        for key, entry in new.items():
            object.__setattr__(value, key, entry)
