"""Where a stack's models differ outside their parameters and buffers. All rows get the first one's."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from evo.organisms.stacking.attributes import TORCHS, Place
from evo.organisms.stacking.kernels import REQUIRES_GRAD
from evo.organisms.stacking.refusal import Unstackable, tensors_of

_SIMPLE = (type(None), int, float, str, np.generic, torch.dtype, torch.device, set)


class Differences(TorchFunctionMode):
    """Tensors may differ until they are used, as most are left from an earlier call. Nothing else may.

    Within this mode, their use raises Unstackable.
    """

    def __init__(self, models: Sequence[nn.Module]) -> None:
        super().__init__()
        self._models = models
        self._tensors: dict[int, tuple[Tensor, Place, str]] = {}
        """By id, with the advice that goes with each."""
        flags = {tuple(tensor.requires_grad for tensor in model.parameters()) for model in models}
        self._train_alike = len(flags) == 1
        self.look("make it a buffer")

    @property
    def exist(self) -> bool:
        return bool(self._tensors) or not self._train_alike

    def look(self, advice: str) -> None:
        for place, mine, theirs in _differences(self._models, ()):
            if not (isinstance(mine, Tensor) and isinstance(theirs, Tensor)):
                raise _refusal(place, advice)
            self._tensors.setdefault(id(mine), (mine, place, advice))

    def check_for_new_ones(self, advice: str, besides: Collection[Place]) -> None:
        """Those may have been used unseen."""
        known = {place for _, place, _ in self._tensors.values()}
        for place, _, _ in _differences(self._models, {*known, *besides}):
            raise _refusal(place, advice)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not self._train_alike and func == REQUIRES_GRAD:
            raise Unstackable("it asks which parameters train, and that differs between individuals")
        for given in pytree.tree_leaves((args, kwargs)):
            if known := self._tensors.get(id(given)):
                raise _refusal(*known[1:])
        return func(*args, **kwargs or {})


def _refusal(place: Place, advice: str) -> Unstackable:
    return Unstackable(f"the attribute {place.key} of {place.module or 'the model'} differs: {advice}")


def _differences(models: Sequence[nn.Module], besides: Collection[Place]) -> Iterator[tuple[Place, Any, Any]]:
    stacked = set(map(id, tensors_of(models[0]).values()))
    for (name, first), *others in zip(*(model.named_modules() for model in models), strict=False):
        if any(type(other).__name__ != type(first).__name__ for _, other in others):
            raise Unstackable(f"{name or 'the model'} is not always a {type(first).__name__}")
        for key, value in vars(first).items():
            if key not in TORCHS and (place := Place(name, key)) not in besides:
                for _, other in others:
                    yield from (
                        (place, *pair) for pair in _parts(value, vars(other).get(key, value), stacked)
                    )


def _parts(first: Any, second: Any, stacked: set[int]) -> Iterator[tuple[Any, Any]]:
    """The smallest that differ. `stacked` has the ids of tensors that each row has for itself."""
    if first is second or id(first) in stacked:
        return
    if not isinstance(first, list | tuple | dict):
        if _differ(first, second):
            yield first, second
        return
    with suppress(RuntimeError, ValueError):  # It holds tensors or arrays.
        if first == second:
            return
    if type(second) is not type(first) or len(first) != len(second):
        yield first, second
        return
    entries = (own.items() if isinstance(own, dict) else own for own in (first, second))
    for mine, theirs in zip(*entries, strict=True):
        yield from _parts(mine, theirs, stacked)


def _differ(first: Any, second: Any) -> bool:
    """Objects of other kinds are taken to be equal."""
    if isinstance(first, Tensor):
        return not (isinstance(second, Tensor) and all(map(torch.equal, _dense(first), _dense(second))))
    if isinstance(first, np.ndarray):
        return not np.array_equal(first, second)
    if isinstance(first, _SIMPLE):
        return not isinstance(second, _SIMPLE) or (first != second and repr(first) != repr(second))
    return False


def _dense(tensor: Tensor) -> list[Tensor]:
    """torch cannot compare sparse tensors."""
    if tensor.layout == torch.strided:
        return [tensor]
    sparse = tensor.to_sparse_coo().coalesce()
    return [sparse.indices(), sparse.values()]
