"""A model's structure without the values of its state, from which it is made again without calling `build`.

Each birth gets new Python objects around the same memory. So nothing that training did to an attribute, a
hook or `requires_grad` reaches the next birth, while the addresses that a CUDA graph reads stay the same.
"""

import gc
import io
import pickle
import sys
import types
import weakref
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from itertools import chain
from numbers import Number
from typing import Any

import torch
from torch import nn

from evo.trainers.frozen import checksum, is_ordinary, overlapping
from evo.trainers.torch_internals import has_gradient_hooks, loads_its_own_way

Memory = dict[int, torch.Tensor]
"""The tensors of one resident model, by their index in its blueprint."""
_NOT_KEPT = (nn.Module, Number, bytes, tuple, type(None))


class NoBlueprint(Exception):
    """A copy of this model would not be what `build` gives."""


@dataclass(frozen=True)
class _TensorSpec:
    """All of a tensor but its values."""

    name: str | None
    """Its first name in the state dict, if it is there."""
    is_registered: bool
    """Whether it is a parameter or a buffer, and so moves with its module."""
    is_parameter: bool
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    attributes: tuple[tuple[str, Hashable], ...]

    def empty(self, device: torch.device) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=device)

    def around(self, memory: torch.Tensor) -> torch.Tensor:
        """Return a new tensor object for this memory."""
        if self.is_parameter:
            tensor: torch.Tensor = nn.Parameter(memory, self.requires_grad)
        else:
            tensor = memory.detach().requires_grad_(self.requires_grad)
        vars(tensor).update(self.attributes)
        return tensor


class _Unpickler(pickle.Unpickler):
    persistent_load: Any = None

    def __init__(self, pickled: bytes, parts: list[Any]) -> None:
        self.persistent_load = parts.__getitem__
        super().__init__(io.BytesIO(pickled))


class Blueprint:
    """A pickle of the model, in which tensors, code and the organism's objects stand as indices."""

    def __init__(self, model: nn.Module, organism: object) -> None:
        """Raises NoBlueprint."""
        if any(map(loads_its_own_way, model.modules())):  # It may count on a value that `build` gave it.
            raise NoBlueprint
        self._parts: list[Any] = []
        self._keys: list[object] = []
        """One for each part. They are equal for two models that differ in their state alone."""
        self._values: Memory = {}
        """The values of the tensors that are not in the state, such as a mask."""
        self._originals = [weakref.ref(part) for part in chain(model.modules(), model.parameters())]

        registered = {id(tensor) for tensor in chain(model.parameters(), model.buffers())}
        state = reversed(model.state_dict(keep_vars=True).items())
        names = {id(value): name for name, value in state if id(value) in registered}
        outside = _held_outside(organism) - registered
        indices: dict[object, int] = {}
        tensors: list[torch.Tensor] = []

        def index_of(part: object) -> int | None:
            is_code = isinstance(part, type | types.FunctionType | types.ModuleType)
            if not (is_code or id(part) in outside or type(part) is str or isinstance(part, torch.Tensor)):
                return None
            # Strings go by value, as a pickle would tell equal ones from identical ones.
            identity = part if type(part) is str else id(part)
            if identity not in indices:
                indices[identity] = len(self._parts)
                if isinstance(part, torch.Tensor) and id(part) not in outside:
                    tensors.append(part)
                    self._add_tensor(part, names.get(id(part)), id(part) in registered)
                else:
                    self._parts.append(part)
                    self._keys.append(_key(part))
            return indices[identity]

        class Pickler(pickle.Pickler):
            persistent_id = staticmethod(index_of)

        file = io.BytesIO()
        try:
            Pickler(file).dump(model)
        except Exception as error:  # A user's objects may refuse in any way.
            raise NoBlueprint from error
        if overlapping(tensors) or not names.keys() <= indices.keys():  # A module may pickle copies.
            raise NoBlueprint
        tensors.clear()  # The class above would keep them until a full collection.
        self._pickled = file.getvalue()

    def is_like(self, other: "Blueprint") -> bool:
        return (self._pickled, self._keys) == (other._pickled, other._keys)

    def original_is_held(self) -> bool:
        """Return whether a closure or the organism still holds a part of the model that the caller let go.

        Such a holder would go on using that part, and not a copy's.
        """
        if any(original() is not None for original in self._originals):
            gc.collect()
        return any(original() is not None for original in self._originals)

    def module(self, memory: Memory, device: torch.device, lent: Collection[str]) -> nn.Module:
        """Return the model in `memory`, which gains what it lacks. Its state is still to be loaded.

        The tensors named in `lent` take no room on the device, as the caller replaces their data.
        """
        parts = list(self._parts)
        for index, spec in enumerate(parts):
            if type(spec) is not _TensorSpec:
                continue
            if spec.name in lent:
                memory.pop(index, None)
                parts[index] = spec.around(spec.empty(spec.device))
                continue
            if index not in memory:
                memory[index] = spec.empty(device if spec.is_registered else spec.device)
            if index in self._values:
                self._values[index] = self._values[index].to(memory[index].device)
                memory[index].copy_(self._values[index])
            parts[index] = spec.around(memory[index])
        module: nn.Module = _Unpickler(self._pickled, parts).load()
        return module

    def _add_tensor(self, tensor: torch.Tensor, name: str | None, is_registered: bool) -> None:
        attributes = tuple(vars(tensor).items())
        is_simple = all(isinstance(value, bool | int | float | str) for _, value in attributes)
        if not (is_ordinary(tensor) and tensor.is_leaf and is_simple and tensor.grad is None):
            raise NoBlueprint
        if has_gradient_hooks(tensor) or (
            name is None and 0 in tensor.stride() and not tensor.is_contiguous()
        ):
            raise NoBlueprint
        if name is None:
            self._values[len(self._parts)] = tensor.detach()
        layout = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
        is_parameter = type(tensor) is nn.Parameter
        spec = _TensorSpec(name, is_registered, is_parameter, *layout, tensor.requires_grad, attributes)
        self._parts.append(spec)
        self._keys.append((spec, None if name else checksum(tensor)))


def _held_outside(organism: object) -> set[int]:
    """Return the ids of the organism and of the mutable objects that it, its classes and their modules name.

    `build` may have given one to the model, which must then see what is written to it later.
    """
    classes = type(organism).__mro__
    modules = filter(None, (sys.modules.get(kind.__module__) for kind in classes))
    values = (value for holder in (organism, *classes, *modules) for value in vars(holder).values())
    return {id(organism)} | {id(value) for value in values if not isinstance(value, _NOT_KEPT)}


def _key(part: object) -> object:
    """Each build makes its lambdas anew, but those that capture nothing do the same."""
    if isinstance(part, types.FunctionType) and not (part.__closure__ or part.__defaults__):
        return part.__code__
    return part if type(part) is str else id(part)
