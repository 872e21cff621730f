"""Frozen tensors: which ones a model has, and the one copy of them that all of a worker's births use."""

import zlib
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch

from evo.storage import model_state
from evo.storage.hashes import Shared
from evo.storage.model_state import Tensors
from evo.storage.run import SHARED, shared_name
from evo.storage.weights import Checkpoint, plain, raw_bytes
from evo.storage.writer import Writer

Checksum = tuple[object, ...]

_LARGE_BUFFER = 2**20
"""A smaller buffer, such as BatchNorm's statistics, does not make a model one that has something frozen."""
_COLUMNS = 509
"""Odd, so that a row's sum shows a flip of every word's top bit; prime, so that no stride matches it."""
_ROW_BYTES = 8 * _COLUMNS
_CACHED_ROWS = 256
_SUMMED_FROM_BYTES = 2**16


class FrozenTensors:
    """Holds the tensors of one shared file on the worker's device."""

    def __init__(self, writer: Writer, device: torch.device) -> None:
        self._writer, self.device = writer, device
        self._file: str | None = None
        self._held: dict[str, torch.Tensor] = {}
        self._checksums: dict[str, dict[str, Checksum]] = {}
        """By the file's hash, and then by name."""
        self._lent: set[str] = set()
        """The tensors that a model has had since they were last checked."""

    def store(self, common: Checkpoint) -> Shared:
        """Write these frozen tensors durably as a shared file of the run, unless it has that already."""
        name = shared_name(common.sha256)
        if not self._writer.run.store.exists(name):
            self._writer.store.create(name, common.write)
        self._writer.store.flush(SHARED)
        self._hold(common, is_a_models=True)
        return Shared(common.sha256, common.digests)

    def tensors(self, shared: Shared) -> Tensors:
        """Return the worker's copy of all that `shared` lists."""
        self._drop_changed()
        if shared.sha256 != self._file or not self._held.keys() >= shared.digests.keys():
            self._held.clear()
            self._hold(Checkpoint.stored(self._writer.run, shared_name(shared.sha256), shared.sha256))
        return {name: self._held[name] for name in shared.digests}

    def lend(self, model: torch.nn.Module, shared: Shared, names: Collection[str]) -> Tensors:
        """Point the model's tensors of these names at the worker's copy. Return all that `shared` lists."""
        common = self.tensors(shared)
        for name, tensor in _named(model, names):
            held = common[name]
            if (held.shape, held.dtype) != (tensor.shape, tensor.dtype):
                continue  # Loading will say what does not fit.
            if held.stride() != tensor.stride():  # The bits of a result may depend on the layout.
                held = self._held[name] = torch.empty_like(tensor, device=self.device).copy_(held)
            tensor.data = held
            self._lent.add(name)
        return {name: self._held[name] for name in shared.digests}

    def equal_in(self, model: torch.nn.Module, shared: Shared, names: Collection[str]) -> Shared | None:
        """Return the part of `shared` that the model's tensors of these names are equal to."""
        self._drop_changed()
        expected = self._checksums[shared.sha256]

        def is_equal(name: str, tensor: torch.Tensor) -> bool:
            held = self._held.get(name) if shared.sha256 == self._file else None
            if held is not None and (tensor.device, tensor.dtype) == (held.device, held.dtype):
                return tensor.is_set_to(held) or checksum(tensor) == expected[name]
            return checksum(tensor) == expected[name]

        tensors = _named(model, shared.digests.keys() & names)
        return shared.only({name for name, tensor in tensors if is_equal(name, tensor)})

    def _hold(self, common: Checkpoint, *, is_a_models: bool = False) -> None:
        """A model's own tensors are copied, as it may go on to change them."""
        self._file, self._lent = common.sha256, set()
        # A file's tensors are mapped from it at any alignment, on which the bits of a result may depend.
        self._held = {
            name: tensor.to(self.device, copy=is_a_models or bool(tensor.data_ptr() % 64))
            for name, tensor in common.weights.items()
        }
        if self._file not in self._checksums:
            self._checksums[self._file] = {name: checksum(tensor) for name, tensor in self._held.items()}

    def _drop_changed(self) -> None:
        """Forget the tensors that a birth has changed, so that they are read again."""
        while self._lent:
            assert self._file is not None
            name = self._lent.pop()
            if checksum(self._held[name]) != self._checksums[self._file][name]:
                del self._held[name]


def frozen_names(model: torch.nn.Module) -> frozenset[str]:
    """Return the parameters and buffers in a newly built model's state that take no gradient."""
    state = model.state_dict(keep_vars=True)
    tensors = [t for t in chain(model.parameters(), model.buffers()) if is_ordinary(t) and t.numel()]
    untrained = [tensor for tensor in tensors if not tensor.requires_grad]
    if not any(t.nbytes >= _LARGE_BUFFER or isinstance(t, torch.nn.Parameter) for t in untrained):
        return frozenset()
    alone = set(map(id, untrained)) - overlapping(tensors)
    return frozenset(name for name in model_state.first_names(state).values() if id(state[name]) in alone)


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's type, shape, strides and bytes are all that there is to its value."""
    is_odd = tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.layout != torch.strided
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not (is_odd or tensor.is_conj())


def overlapping(tensors: Iterable[torch.Tensor]) -> set[int]:
    """Return the ids of the tensors that share memory with another, as a view does."""
    ids: set[int] = set()
    reach, furthest = 0, 0
    for tensor in sorted((t for t in tensors if t.numel()), key=lambda tensor: tensor.data_ptr()):
        if tensor.data_ptr() < reach:
            ids |= {id(tensor), furthest}
        last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        end = tensor.data_ptr() + (last + 1) * tensor.element_size()
        if end > reach:
            reach, furthest = end, id(tensor)
    return ids


def checksum(values: torch.Tensor | np.ndarray) -> Checksum:
    """Return a value that shows a change, at the speed of memory and on any device.

    torch's own count of changes misses those made through `.data`. The bytes are laid out as a table of
    words, and both its rows and its columns are summed, so that a move shows too.
    """
    raw = _bytes(values)
    if len(raw) < _SUMMED_FROM_BYTES:
        return values.dtype, values.shape, zlib.crc32(_as_array(raw).data)
    whole, crc = len(raw) // _ROW_BYTES * _ROW_BYTES, 0
    is_array = isinstance(raw, np.ndarray)
    table = raw[:whole].view(np.int64 if is_array else torch.int64).reshape(-1, _COLUMNS)
    parts = np.split(table, range(_CACHED_ROWS, len(table), _CACHED_ROWS)) if is_array else [table]
    rows, columns = zip(*((part.sum(1), part.sum(0)) for part in parts), strict=True)
    for part in (*rows, sum(columns), raw[whole:]):
        crc = zlib.crc32(_as_array(part).data, crc)
    return values.dtype, values.shape, crc


def _bytes(values: torch.Tensor | np.ndarray) -> Any:
    """Return the bytes as an array, or as a tensor if they are on a GPU."""
    if isinstance(values, np.ndarray):
        return values.ravel("K").view(np.uint8) if values.nbytes else np.empty(0, np.uint8)
    raw = raw_bytes(values.detach().contiguous() if values.numel() > 1 else plain(values))
    return raw.numpy() if raw.is_cpu else raw.clone() if raw.storage_offset() % 8 else raw


def _as_array(values: Any) -> np.ndarray:
    return values if isinstance(values, np.ndarray) else values.cpu().numpy()


def _named(model: torch.nn.Module, names: Collection[str]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in model.state_dict(keep_vars=True).items():
        if name in names and isinstance(value, torch.Tensor) and is_ordinary(value):
            yield name, value
