"""What a stack's calls leave in the attributes of its first model, whose code they run, for every model."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from evo.organisms.changes import MOST_ENTRIES, Marks, is_same, marks_within
from evo.organisms.interface import Organism
from evo.organisms.stacking.kernels import row_of
from evo.organisms.stacking.refusal import Unstackable, tensors_of

TORCHS = vars(nn.Module()).keys() - {"training"}
"""The attributes in which a module keeps its tensors, children and hooks."""
_UNCHANGING = (type(None), int, float, str, nn.Module, Organism)
"""In place, that is. A child module has places of its own, and the organism is no part of a model."""
_ABSENT = object()
_NO_MARKS: Marks = [(_ABSENT, None)]


class Place(NamedTuple):
    module: str
    key: str


class Assignments:
    def __init__(self, models: Mapping[int, nn.Module]) -> None:
        """`models` are by row."""
        self._models, self._top = models, next(iter(models))
        self._modules = dict(models[self._top].named_modules())
        self._parts = {row: dict(model.named_modules()) | tensors_of(model) for row, model in models.items()}
        """Where the first model's attribute holds one of its parts, another's gets its own."""
        self.changed: dict[Place, bool] = {}
        """Each with whether it was only ever changed in place."""
        self._recent: list[Place] = []

    @contextmanager
    def noting(self) -> Iterator[None]:
        before = self._marks()
        try:
            yield
        finally:
            now, self._recent = self._marks(), []
            for names in before | now:
                old, new = before.get(names, _NO_MARKS), now.get(names, _NO_MARKS)
                if not is_same(old, new):
                    self._recent.append(place := Place(*names))
                    self.changed[place] = self.changed.get(place, True) and old[0][0] is new[0][0]

    def share(self) -> None:
        """The last call's changes, between steps. A long history waits, or each step would copy it all."""
        recent, self._recent = self._recent, []
        if places := [place for place in recent if not _is_long(self._value(place))]:
            for row in list(self._models)[1:]:
                self._give(row, places)

    def settle(self) -> None:
        """Gives each model what it would hold had it been called alone."""
        for row in reversed(list(self._models)) if self.changed else ():
            self._give(row, self.changed)
        self.changed, self._recent = {}, []

    def _give(self, row: int, places: Iterable[Place]) -> None:
        model = self._models[row]
        copies = {id(part): self._parts[row].get(name, part) for name, part in self._parts[self._top].items()}
        for place in places:
            module, value = model.get_submodule(place.module), self._value(place)
            own = _attributes(module).get(place.key, _ABSENT)
            if own is value and row != self._top:
                continue
            if value is _ABSENT:
                if own is not _ABSENT:
                    delattr(module, place.key)
                continue
            value = _copied(value, row, copies, place)
            if not (self.changed[place] and _refilled(own, value)):
                _assign(module, place.key, value, like=self._modules[place.module])

    def _value(self, place: Place) -> Any:
        return _attributes(self._modules[place.module]).get(place.key, _ABSENT)

    def _marks(self) -> dict[tuple[str, str], Marks]:
        return {
            (name, key): [(value, None)] if isinstance(value, _UNCHANGING) else _marks(value)
            for name, module in self._modules.items()
            for key, value in _attributes(module).items()
            if key not in TORCHS
        }


def _attributes(module: nn.Module) -> dict[str, Any]:
    return vars(module) | module._buffers | module._modules


def _marks(value: object) -> Marks:
    found = marks_within([value], depth=3)
    for part, _ in list(found):
        if isinstance(part, deque):
            found += [(entry, None) for entry in part]
        elif isinstance(part, np.ndarray) and part.size <= MOST_ENTRIES:
            found.append((part, part.tobytes()))
    return found


def _is_long(value: object) -> bool:
    parts = (part for part, _ in marks_within([value], depth=2))
    return any(isinstance(part, list | dict | deque) and len(part) > MOST_ENTRIES for part in parts)


def _copied(value: Any, row: int, copies: dict[int, Any], place: Place) -> Any:
    try:
        with _TakingRow(row):
            return copy.deepcopy(value, copies)
    except (TypeError, copy.Error) as error:
        whose = place.module or "the model"
        raise Unstackable(f"the attribute {place.key} of {whose} changes, and cannot be copied") from error


class _TakingRow(TorchFunctionMode):
    def __init__(self, row: int) -> None:
        super().__init__()
        self._row = row

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__:
            return row_of(args[0], self._row).detach().clone()
        return func(*args, **kwargs or {})


def _refilled(own: Any, value: Any) -> bool:
    """Whether `own` could take the contents. It has to stay, as a hook's closure may hold it."""
    if type(own) is not type(value) or isinstance(own, Tensor):
        return False
    if isinstance(own, dict | set | list | deque):
        own.clear()
        (own.update if isinstance(own, dict | set) else own.extend)(value)
    elif hasattr(own, "__dict__"):
        vars(own).update(vars(value))
    else:
        return False
    return True


def _assign(module: nn.Module, key: str, value: Any, like: nn.Module) -> None:
    if key in like._buffers:
        module.register_buffer(key, value, persistent=key not in like._non_persistent_buffers_set)
    else:
        setattr(module, key, value)
