"""A model without the values of its state, from which others are made without calling `build` again.

A child gets all its state from its parent, so building it would only cost time: seconds, for a large one.
"""

import gc
import io
import pickle
import types
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

from evo.engine.checksums import checksum
from evo.engine.frozen import is_ordinary, overlapping
from evo.storage.model_state import Tensors, first_names

_OWN_LOADING = ("load_state_dict", "_load_from_state_dict")
_OWN_SAVING = ("state_dict", "_save_to_state_dict", "get_extra_state", "set_extra_state", "load_state_dict")


class NoBlueprint(Exception):
    """A copy of this model would not be what `build` gives."""


@dataclass(frozen=True)
class _Tensor:
    """All of a tensor but the values that will be loaded into it."""

    kind: type
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    attributes: tuple[tuple[str, Hashable], ...]

    def made(self, values: torch.Tensor | None) -> torch.Tensor:
        tensor = torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)
        if values is not None:
            tensor.copy_(values)
        if self.kind is torch.nn.Parameter:
            tensor = torch.nn.Parameter(tensor, self.requires_grad)
        elif self.requires_grad:
            tensor.requires_grad_()
        if self.attributes:
            vars(tensor).update(self.attributes)
        return tensor


class _Unpickler(pickle.Unpickler):
    persistent_load: Any = None

    def __init__(self, pickled: bytes, parts: list[Any]) -> None:
        self.persistent_load = parts.__getitem__
        super().__init__(io.BytesIO(pickled))


class Blueprint:
    """A pickle of the model, in which tensors, code and the organism stand as numbers. It is never stored."""

    def __init__(self, model: torch.nn.Module, organism: object) -> None:
        """Raises NoBlueprint."""
        self._parts: list[Any] = []
        self._values: dict[int, torch.Tensor] = {}
        """Of the tensors that are not in the model's state, by their place in `_parts`."""
        self._originals = [weakref.ref(part) for part in chain(model.modules(), model.parameters())]
        self._keys: list[object] = []
        """Equal for the parts of two models that differ in their state alone."""
        if any(map(_loads_its_own_way, model.modules())):
            raise NoBlueprint
        held = {id(tensor) for tensor in chain(model.parameters(), model.buffers())}
        named = model.state_dict(keep_vars=True)
        state = held & {id(value) for value in named.values()}
        places: dict[object, int] = {}
        tensors: list[torch.Tensor] = []

        def place_of(part: object) -> int | None:
            is_code = isinstance(part, type | types.FunctionType | types.ModuleType)
            # Texts go by value, as a pickle would tell equal ones from identical ones.
            if not (is_code or part is organism or type(part) is str or isinstance(part, torch.Tensor)):
                return None
            if (identity := part if type(part) is str else id(part)) not in places:
                places[identity] = len(self._parts)
                if isinstance(part, torch.Tensor):
                    tensors.append(part)
                    self._add_tensor(part, in_state=id(part) in state)
                else:
                    self._parts.append(part)
                    self._keys.append(_key(part))
            return places[identity]

        class Pickler(pickle.Pickler):
            persistent_id = staticmethod(place_of)

        try:
            Pickler(pickled := io.BytesIO()).dump(model)
        except Exception as error:  # A user's objects may refuse in any way.
            raise NoBlueprint from error
        if overlapping(tensors) or not state <= places.keys():  # A module may pickle copies of its tensors.
            raise NoBlueprint
        tensors.clear()  # The class above would keep them until a full collection.
        self._pickled = pickled.getvalue()
        self._state: dict[str, int] | None = None
        """The place of each tensor of a checkpoint, if loading one does nothing but copy them."""
        if all(map(_only_copies, model.modules())) and all(id(value) in state for value in named.values()):
            self._state = {name: places[id(named[name])] for name in first_names(named).values()}

    @property
    def only_copies(self) -> bool:
        return self._state is not None

    def is_like(self, other: "Blueprint") -> bool:
        return (self._pickled, self._keys) == (other._pickled, other._keys)

    def outlived_by_its_model(self) -> bool:
        """Once the caller has let the model go: whether a closure or the organism holds a part of it.

        Such a holder would go on using that part, and not a copy's.
        """
        if self._is_held():
            gc.collect()
        return self._is_held()

    def model(self) -> tuple[torch.nn.Module, Tensors | None]:
        """With no values in its state; and the tensors to copy a checkpoint into, if that will do."""
        parts = [
            part.made(self._values.get(place)) if type(part) is _Tensor else part
            for place, part in enumerate(self._parts)
        ]
        state = None if self._state is None else {name: parts[place] for name, place in self._state.items()}
        return _Unpickler(self._pickled, parts).load(), state

    def _is_held(self) -> bool:
        return any(original() is not None for original in self._originals)

    def _add_tensor(self, tensor: torch.Tensor, *, in_state: bool) -> None:
        hooked = tensor._backward_hooks or tensor._post_accumulate_grad_hooks
        simple = all(isinstance(value, bool | int | float | str) for value in vars(tensor).values())
        if not (is_ordinary(tensor) and tensor.is_leaf and simple) or hooked or tensor.grad is not None:
            raise NoBlueprint
        if not in_state:
            if 0 in tensor.stride() and not tensor.is_contiguous():
                raise NoBlueprint
            self._values[len(self._parts)] = tensor.detach()
        layout = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
        self._parts.append(_Tensor(type(tensor), *layout, tensor.requires_grad, tuple(vars(tensor).items())))
        self._keys.append((self._parts[-1], None if in_state else checksum(tensor)))


def _key(part: object) -> object:
    """Each build makes its lambdas anew. Those that capture nothing are the same all the same."""
    if isinstance(part, types.FunctionType) and not (part.__closure__ or part.__defaults__):
        return part.__code__
    return part if type(part) is str else id(part)


def _loads_its_own_way(module: torch.nn.Module) -> bool:
    """Then it may count on a value that `build` gave it."""
    methods = (getattr(type(module), name) for name in _OWN_LOADING)
    return bool(module._load_state_dict_pre_hooks) or any(
        not m.__module__.startswith("torch.") for m in methods
    )


def _only_copies(module: torch.nn.Module) -> bool:
    """Whether nothing happens when its state is taken or loaded. BatchNorm's own way is for older files."""
    kind, plain = type(module), torch.nn.Module
    hooks = (module._load_state_dict_post_hooks, module._state_dict_hooks, module._state_dict_pre_hooks)
    loads = (plain._load_from_state_dict, torch.nn.BatchNorm1d._load_from_state_dict)
    saves = all(getattr(kind, name) is getattr(plain, name) for name in _OWN_SAVING)
    return saves and kind._load_from_state_dict in loads and not any(hooks)
