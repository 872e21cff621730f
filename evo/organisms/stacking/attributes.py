"""What a stack's calls leave in the attributes of its first model, whose code they run, for every model."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from evo.organisms.changes import MOST_ENTRIES, PLAIN_TYPES, is_same, version_of
from evo.organisms.stacking.contents import ABSENT, SIMPLE, attributes, entries, refill
from evo.organisms.stacking.kernels import row_of
from evo.organisms.stacking.refusal import Unstackable

_DEPTH = 6

Marks = list[tuple[object, Any]]
"""Values, each with its path from the model and its version."""


class Place(NamedTuple):
    module: str
    key: str

    def __str__(self) -> str:
        return f"the attribute {self.key} of {self.module or 'the model'}"


class Assignments:
    def __init__(self, models: Mapping[int, nn.Module], tensors: Mapping[int, Mapping[str, Tensor]]) -> None:
        """The models and their tensors are by row."""
        self._models, self._top = models, next(iter(models))
        self._modules = dict(models[self._top].named_modules())
        self._tensors = tensors
        self.count = 0
        """Of the changes so far."""
        self.unshared: dict[Place, None] = {}
        self._changed: dict[Place, None] = {}
        self._made: dict[int, object] = {}
        """By id, what the calls have put into the changed places, or changed as a whole."""
        self._kept: dict[int, object] = {}
        """The rest of what is there. Each model keeps its own, as a hook's closure may hold it."""

    @contextmanager
    def noting(self) -> Iterator[None]:
        before = self._marks()
        try:
            yield
        finally:
            now = self._marks()
            found = [Place(*at) for at in before | now if not is_same(before.get(at, []), now.get(at, []))]
            self.count += len(found)
            self.unshared |= dict.fromkeys(found)
            self._changed |= dict.fromkeys(found)
            self._sort(*([*chain(*(own.get(at, []) for at in self._changed))] for own in (before, now)))

    def share(self) -> None:
        """With the other models, between steps. A long history waits, or each step would copy it all."""
        marks = {place: _marks(self._at(place), place, set()) for place in self.unshared}
        places = [place for place, own in marks.items() if not any(_is_long(part) for part, _ in own)]
        for row in list(self._models)[1:] if places else ():
            self._give(row, places)
        self.unshared = {place: None for place in self.unshared if place not in places}

    def settle(self) -> None:
        """Gives each model what it would hold had it been called alone."""
        for row in reversed(list(self._models)) if self._changed else ():
            self._give(row, self._changed)
        self.unshared, self._changed, self._made, self._kept = {}, {}, {}, {}

    def _sort(self, before: Marks, now: Marks) -> None:
        old = {mark[0]: (part, mark[1]) for part, mark in before}
        made = {}
        for part, (path, version) in now:
            was, old_version = old.get(path, (ABSENT, None))
            if (
                id(part) in self._made
                or part is not was
                or (version != old_version and entries(part) is None)
            ):
                made[id(part)] = part
        self._made, self._kept = made, {id(part): part for part, _ in now if id(part) not in made}

    def _give(self, row: int, places: Iterable[Place]) -> None:
        # Where the first model's attribute holds one of its parts, another's gets its own.
        parts = {**dict(self._models[row].named_modules()), **self._tensors[row]}
        firsts = {**self._modules, **self._tensors[self._top]}
        copies = {id(part): parts.get(name, part) for name, part in firsts.items()}
        for place in places:
            module, value = self._models[row].get_submodule(place.module), self._at(place)
            own = _held(module).get(place.key, ABSENT)
            if value is ABSENT:
                if own is not ABSENT:
                    delattr(module, place.key)
                continue
            try:
                value = self._merged(value, own, row, copies)
            except (TypeError, KeyError, copy.Error) as error:  # KeyError, from a dict's __getattr__.
                raise Unstackable(f"{place} changes, and cannot be copied") from error
            if value is not own:
                _assign(module, place.key, value, like=self._modules[place.module])

    def _merged(self, value: Any, own: Any, row: int, copies: dict[int, Any]) -> Any:
        """What a model that holds `own` gets for the first one's `value`."""
        if isinstance(value, SIMPLE) or (own is value and row != self._top):
            return value
        if id(value) in copies or id(value) not in self._kept or type(own) is not type(value):
            with _TakingRow(row):
                return copy.deepcopy(value, copies)
        copies[id(value)] = own
        if (found := entries(value)) is None:
            return own
        old = entries(own) or {}
        new = {key: self._merged(entry, old.get(key, ABSENT), row, copies) for key, entry in found.items()}
        if not isinstance(own, tuple):
            refill(own, new)
        elif any(new[key] is not old.get(key) for key in new):
            copies[id(value)] = tuple.__new__(type(own), new.values())
        return copies[id(value)]

    def _at(self, place: Place) -> Any:
        return _held(self._modules[place.module]).get(place.key, ABSENT)

    def _marks(self) -> dict[tuple[str, str], Marks]:
        seen = set[int]()
        return {
            (name, key): _marks(value, (name, key), seen)
            for name, module in self._modules.items()
            for key, value in _held(module).items()
        }


def _held(module: nn.Module) -> dict[str, Any]:
    return attributes(module) | module._buffers | module._modules


def _marks(value: Any, path: tuple[object, ...], seen: set[int]) -> Marks:
    """It looks into an object once, as many modules may hold one config."""
    if type(value) in PLAIN_TYPES or id(value) in seen:
        return [(value, (path, None))]
    seen.add(id(value))
    is_small = isinstance(value, np.ndarray) and value.size <= MOST_ENTRIES
    marks: Marks = [(value, (path, value.tobytes() if is_small else version_of(value)))]
    if _is_long(value):
        marks.append((next(reversed(value)), ((*path, -1), None)))
    elif len(path) < _DEPTH:
        for key, entry in (entries(value) or {}).items():
            marks += _marks(entry, (*path, key), seen)
    return marks


def _is_long(value: object) -> bool:
    """Of such a container, only the number of entries and the last one are watched."""
    return isinstance(value, list | dict | deque) and len(value) > MOST_ENTRIES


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


def _assign(module: nn.Module, key: str, value: Any, like: nn.Module) -> None:
    if key in like._buffers:
        module.register_buffer(key, value, persistent=key not in like._non_persistent_buffers_set)
    else:
        setattr(module, key, value)
