"""The attributes that a stack has only once, as all its rows run the first model's code."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from evo.organisms.stacking.kernels import is_by_row
from evo.organisms.stacking.refusal import Unstackable, tensors_of

_TORCHS = vars(nn.Module()).keys() - {"training"}
_SIMPLE = (type(None), int, float, str, np.generic, torch.dtype, torch.device)
_ABSENT = object()


def check_alike(models: Sequence[nn.Module], advice: str) -> None:
    stacked = set(map(id, tensors_of(models[0]).values()))
    for (name, first), *others in zip(*(model.named_modules() for model in models), strict=False):
        if any(type(other).__name__ != type(first).__name__ for _, other in others):
            raise Unstackable(f"{name or 'the model'} is not always a {type(first).__name__}")
        for key, value in vars(first).items():
            # A hook, as weight_norm's, sets its tensor anew before each call.
            if key in _TORCHS or (first._forward_pre_hooks and isinstance(value, Tensor)):
                continue
            if any(_differ(value, vars(other).get(key, value), stacked) for _, other in others):
                raise Unstackable(f"the attribute {key} of {name or 'the model'} differs: {advice}")


class Assignments:
    """What the calls of a stack assign to its first model, besides the tensors that each row has."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self._modules, self._others = dict(models[0].named_modules()), models[1:]
        self._before: dict[tuple[str, str], object] = {}
        """By the names of the module and of the attribute."""

    @contextmanager
    def noting(self) -> Iterator[None]:
        before = {name: _attributes(module) for name, module in self._modules.items()}
        try:
            yield
        finally:
            for name, module in self._modules.items():
                for key, value in _attributes(module).items():
                    if value is not (old := before[name].get(key, _ABSENT)):
                        self._before.setdefault((name, key), old)
        for name, key in self._before:
            if is_by_row(self._modules[name]._buffers.get(key)):
                raise Unstackable(f"the buffer {key} of {name or 'the model'} has no value from build()")

    def settle(self) -> None:
        """Leaves all models alike: each gets a counter or a cache, and none what was computed by row."""
        for (name, key), old in self._before.items():
            module = self._modules[name]
            if (value := _attributes(module).get(key, _ABSENT)) is _ABSENT:
                continue
            if _is_plain(value):
                for other in self._others:
                    _assign(other.get_submodule(name), key, copy.deepcopy(value), like=module)
            elif old is _ABSENT:
                delattr(module, key)
            else:
                setattr(module, key, old)
        self._before = {}


def _attributes(module: nn.Module) -> dict[str, Any]:
    return vars(module) | module._buffers


def _assign(module: nn.Module, key: str, value: Any, like: nn.Module) -> None:
    if key in like._buffers:
        module.register_buffer(key, value, persistent=key not in like._non_persistent_buffers_set)
    else:
        setattr(module, key, value)


def _is_plain(value: object) -> bool:
    """Whether it is sure to hold nothing by row."""
    if isinstance(value, list | tuple | set | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, (*_SIMPLE, np.ndarray, Tensor)) and not is_by_row(value)


def _differ(first: Any, second: Any, stacked: set[int]) -> bool:
    """Of values and their containers. `stacked` has the ids of tensors that each row has for itself."""
    if first is second or id(first) in stacked:
        return False
    if isinstance(first, Tensor):
        return not (isinstance(second, Tensor) and torch.equal(first, second))
    if isinstance(first, np.ndarray):
        return not np.array_equal(first, second)
    if isinstance(first, (*_SIMPLE, set)):
        return not isinstance(second, (*_SIMPLE, set)) or (first != second and repr(first) != repr(second))
    if not isinstance(first, list | tuple | dict):
        return False
    with suppress(RuntimeError, ValueError):  # It holds tensors or arrays.
        if first == second:
            return False
    if type(second) is not type(first) or len(first) != len(second):
        return True
    parts = (own.items() if isinstance(own, dict) else own for own in (first, second))
    return any(_differ(mine, theirs, stacked) for mine, theirs in zip(*parts, strict=True))
