"""Where a stack's models differ outside their parameters and buffers. All rows get the first one's."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from evo.organisms.stacking.attributes import Place
from evo.organisms.stacking.contents import ABSENT, SIMPLE, attributes, entries
from evo.organisms.stacking.kernels import REQUIRES_GRAD, is_by_row
from evo.organisms.stacking.recurrent import FLAT_WEIGHTS
from evo.organisms.stacking.refusal import Unstackable, taken_from_elsewhere, tensors_of
from evo.population.traits import TraitValues

_DEPTH = 12
_WITHOUT_VALUES = {
    *(vars(torch._C.TensorBase)[name].__get__ for name in ("shape", "ndim", "dtype", "device")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.new_zeros, torch.zeros_like),
}
"""The ways to use a tensor's form alone."""


class Differences(TorchFunctionMode):
    """Tensors may differ until they are used, as most are left from an earlier call. Nothing else may.

    Within this mode, their use raises Unstackable.
    """

    def __init__(self, models: Sequence[nn.Module]) -> None:
        super().__init__()
        self._models = models
        flags = {tuple(tensor.requires_grad for tensor in model.parameters()) for model in models}
        self._names = {id(tensor): name for name, tensor in tensors_of(models[0]).items()}
        self._train_alike = len(flags) == 1
        self.look("make it a buffer")

    @property
    def exist(self) -> bool:
        return bool(self.tensors) or not self._train_alike

    def look(self, advice: str, besides: Collection[Place] = ()) -> None:
        self.tensors: dict[int, tuple[Tensor, str]] = {}
        """By id, with what to say of each."""
        self._unlike_forms: set[int] = set()
        for place, mine, theirs in _differences(self._models, besides):
            cause = f"{place} differs: {advice}"
            if name := self._names.get(id(mine)):
                cause = taken_from_elsewhere(name)
            if not (isinstance(mine, Tensor) and isinstance(theirs, Tensor)):
                raise Unstackable(cause)
            self.tensors[id(mine)] = mine, cause
            if (mine.shape, mine.dtype) != (theirs.shape, theirs.dtype):
                self._unlike_forms.add(id(mine))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not self._train_alike and func == REQUIRES_GRAD:
            raise Unstackable("it asks which parameters train, and that differs between individuals")
        for given in pytree.tree_leaves((args, kwargs)):
            known = self.tensors.get(id(given))
            if known and (func not in _WITHOUT_VALUES or id(given) in self._unlike_forms):
                raise Unstackable(known[1])
        return func(*args, **kwargs or {})


def _differences(models: Sequence[nn.Module], besides: Collection[Place]) -> Iterator[tuple[Place, Any, Any]]:
    first = [(name, module, attributes(module)) for name, module in models[0].named_modules()]
    tree = _tree(models[0])
    for model in models[1:]:
        passed = {id(module) for _, module, _ in first}
        if (other_tree := _tree(model)) != tree:
            raise Unstackable(_unlike(tree, other_tree))
        for (name, _, mine), other in zip(first, model.modules(), strict=True):
            theirs = attributes(other)
            for key in mine | theirs:
                pair = mine.get(key, ABSENT), theirs.get(key, ABSENT)
                if pair[0] is pair[1] or key in FLAT_WEIGHTS:
                    continue
                if (place := Place(name, key)) not in besides:
                    yield from ((place, *parts) for parts in _parts(*pair, passed, _DEPTH))


def _tree(model: nn.Module) -> dict[str, tuple[str, str]]:
    """By name, each module's class, and its first name, as it may have several."""
    firsts: dict[int, str] = {}
    return {
        name: (type(module).__name__, firsts.setdefault(id(module), name))
        for name, module in model.named_modules(remove_duplicate=False)
    }


def _unlike(tree: dict[str, tuple[str, str]], other: dict[str, tuple[str, str]]) -> str:
    name = next(name for name in tree | other if tree.get(name) != other.get(name))
    if name in tree and name in other and tree[name][0] == other[name][0]:
        return f"{name} is not always the same one of its modules"
    return f"{name or 'the model'} is not always a {(other | tree)[name][0]}"


def _parts(first: Any, second: Any, passed: set[int], depth: int) -> Iterator[tuple[Any, Any]]:
    """The smallest that differ. `passed` has the ids of what needs no look, or has had one."""
    if first is second or id(first) in passed or not depth:
        return
    if isinstance(first, (*SIMPLE, set, CodeType, Tensor, np.ndarray)):
        if _differ(first, second):
            yield first, second
        return
    passed.add(id(first))
    with suppress(Exception):  # It may hold tensors or arrays.
        if first == second:
            return
    mine, theirs = _entries(first), _entries(second)
    if _name(first) != _name(second) or mine.keys() != theirs.keys():
        yield first, second
        return
    for key, entry in mine.items():
        yield from _parts(entry, theirs[key], passed, depth - 1)


def _entries(value: Any) -> dict[Any, Any]:
    if isinstance(value, nn.Module):
        return attributes(value) | value._parameters | value._buffers | value._modules
    if isinstance(value, partial):
        return dict(enumerate((value.func, *_constants([*value.args, *value.keywords.values()]))))
    if isinstance(value, MethodType):
        return {0: value.__func__, 1: value.__self__}
    if isinstance(value, FunctionType):
        held = list(value.__defaults__ or ())
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # It is empty.
                held.append(cell.cell_contents)
        return dict(enumerate((value.__code__, *_constants(held))))
    return entries(value) or {}


def _constants(held: list[Any]) -> list[Any]:
    """A function's lists and objects are left out: a call may fill them, and no other model gets that."""
    kinds = (*SIMPLE, tuple, Tensor, np.ndarray, BuiltinFunctionType, TraitValues)
    return [value for value in held if isinstance(value, kinds)]


def _name(value: object) -> tuple[str, object]:
    """build() may define classes and functions anew."""
    return type(value).__qualname__, getattr(value, "__name__", None) if callable(value) else None


def _differ(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor):
        return not (is_by_row(first) or first.is_meta) and not (
            isinstance(second, Tensor) and all(map(torch.equal, _dense(first), _dense(second)))
        )
    if isinstance(first, np.ndarray):
        if not isinstance(second, np.ndarray) or first.shape != second.shape:
            return True
        if first.dtype == object:
            return any(
                any(_parts(*pair, set(), _DEPTH)) for pair in zip(first.flat, second.flat, strict=True)
            )
        return not np.array_equal(first, second, equal_nan=first.dtype.kind == second.dtype.kind == "f")
    return not isinstance(second, (*SIMPLE, set, CodeType)) or (
        first != second and repr(first) != repr(second)
    )


def _dense(tensor: Tensor) -> list[Tensor]:
    """torch cannot compare sparse tensors."""
    if tensor.layout == torch.strided:
        return [tensor]
    sparse = tensor.to_sparse_coo().coalesce()
    return [sparse.indices(), sparse.values()]
