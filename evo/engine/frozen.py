"""Frozen tensors: which of a model's they are, and the one copy of them that a worker's births all use."""

from collections.abc import Collection, Iterable, Iterator
from itertools import chain

import torch

from evo.engine.checksums import Checksum, checksum
from evo.storage import model_state
from evo.storage.model_state import Tensors
from evo.storage.run import SHARED, shared_name
from evo.storage.weights import Checkpoint, Shared
from evo.storage.writer import Writer

_LARGE_BUFFER = 2**20
"""Smaller ones, such as BatchNorm's statistics, do not make a model one that has something frozen."""
_COPIED_BELOW = 2**16
"""A birth gets its own copy of a smaller tensor, so that changing it does not cost a read of the file."""


def frozen_names(model: torch.nn.Module) -> frozenset[str]:
    """Of a model as `build` returns it: the parameters and buffers in its state that take no gradient."""
    state = model.state_dict(keep_vars=True)
    tensors = [t for t in chain(model.parameters(), model.buffers()) if is_ordinary(t) and t.numel()]
    if not any(
        t.nbytes >= _LARGE_BUFFER or isinstance(t, torch.nn.Parameter) for t in tensors if not t.requires_grad
    ):
        return frozenset()
    alone = {id(tensor) for tensor in tensors if not tensor.requires_grad} - overlapping(tensors)
    firsts = model_state.first_names(state).values()
    return frozenset(name for name in firsts if id(state[name]) in alone)


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether its type, shape, strides and bytes are all that there is to its value."""
    odd = tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.layout != torch.strided
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not (odd or tensor.is_conj())


def overlapping(tensors: Iterable[torch.Tensor]) -> set[int]:
    """The ids of those that share memory with another, as a view does."""
    found: set[int] = set()
    reach, furthest = 0, 0
    for tensor in sorted((t for t in tensors if t.numel()), key=lambda tensor: tensor.data_ptr()):
        if tensor.data_ptr() < reach:
            found |= {id(tensor), furthest}
        last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        if (end := tensor.data_ptr() + (last + 1) * tensor.element_size()) > reach:
            reach, furthest = end, id(tensor)
    return found


class FrozenTensors:
    """Holds the tensors of one shared file on the worker's device."""

    def __init__(self, writer: Writer, device: torch.device) -> None:
        self._writer, self._device = writer, device
        self._file: str | None = None
        self._held: dict[str, torch.Tensor] = {}
        self._checksums: dict[str, dict[str, Checksum]] = {}
        """By file and name."""
        self._in_use: set[str] = set()
        """Those that a model has had since they were last checked."""

    def store(self, common: Checkpoint) -> Shared:
        """Make these frozen tensors a shared file of the run, durably, unless it has that already."""
        name = shared_name(common.sha256)
        if not self._writer.run.store.exists(name):
            self._writer.store.create(name, common.write)
        self._writer.store.flush(SHARED)
        self._hold(common)
        return Shared(common.sha256, common.digests)

    def give(self, model: torch.nn.Module, shared: Shared, names: Collection[str], *, copy: bool) -> Tensors:
        """Makes the model's tensors of these names the shared ones. Returns all that `shared` lists."""
        self._drop_changed()
        if shared.sha256 != self._file or not self._held.keys() >= shared.digests.keys():
            self._held.clear()
            self._hold(Checkpoint.stored(self._writer.run, shared_name(shared.sha256), shared.sha256))
        for name, own in _named(model, shared.digests.keys() & names):
            held = self._held[name]
            if (held.shape, held.dtype) != (own.shape, own.dtype):
                continue  # Loading says what does not fit.
            if held.stride() != own.stride():  # The bits of a result may depend on the layout.
                held = self._held[name] = torch.empty_like(own, device=self._device).copy_(held)
            if copy or held.nbytes < _COPIED_BELOW:
                own.data = held.clone()
            else:
                own.data = held
                self._in_use.add(name)
        return {name: self._held[name] for name in shared.digests}

    def equal_in(self, model: torch.nn.Module, shared: Shared, names: Collection[str]) -> Shared | None:
        """The part of `shared` that the model's tensors of these names are equal to."""
        self._drop_changed()
        expected = self._checksums[shared.sha256]

        def is_equal(name: str, own: torch.Tensor) -> bool:
            held = self._held.get(name) if shared.sha256 == self._file else None
            is_held = held is not None and (own.device, own.dtype) == (held.device, held.dtype)
            return (is_held and held is not None and own.is_set_to(held)) or checksum(own) == expected[name]

        return shared.only({n for n, own in _named(model, shared.digests.keys() & names) if is_equal(n, own)})

    def _hold(self, common: Checkpoint) -> None:
        self._file, self._in_use = common.sha256, set()
        # A file's tensors are mapped from it, at any alignment, on which the bits of a result may depend.
        self._held = {
            name: tensor.to(self._device, copy=bool(tensor.data_ptr() % 64))
            for name, tensor in common.weights.items()
        }
        if self._file not in self._checksums:
            self._checksums[self._file] = {name: checksum(tensor) for name, tensor in self._held.items()}

    def _drop_changed(self) -> None:
        while self._in_use:
            assert self._file is not None
            name = self._in_use.pop()
            if checksum(self._held[name]) != self._checksums[self._file][name]:
                del self._held[name]


def _named(model: torch.nn.Module, names: Collection[str]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in model.state_dict(keep_vars=True).items():
        if name in names and isinstance(value, torch.Tensor) and is_ordinary(value):
            yield name, value
