"""The file that holds the checkpoints of a stack: one table of bytes, with a row for each individual.

All rows have one layout. This module needs no torch, so that the coordinator can take a row out.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, TensorSpec, safe_open, serialize

from evo.errors import MOUNT_FAULTS, WorkerFault, error_number
from evo.storage import hashes
from evo.storage.hashes import OPTIMIZER, SCORES, DamagedCheckpoint, Raw, Shared

ROWS = "rows"
_ALIGNMENT = 16

Bytes = NDArray[np.uint8]


class Part(NamedTuple):
    """One tensor of a row, under the name that it has in an individual's own file."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


@dataclass(frozen=True, eq=False)
class Layout:
    parts: tuple[Part, ...]
    """The weights come first."""
    frozen: frozenset[str]
    shared: Shared | None

    @staticmethod
    def of(
        tensors: list[tuple[str, str, tuple[int, ...], int]], frozen: frozenset[str], shared: Shared | None
    ) -> "Layout":
        """`tensors` has each one's name, type, shape and number of bytes."""
        parts, start = [], 0
        for name, dtype, shape, size in tensors:
            parts.append((name, dtype, shape, start, start + size))
            start = _aligned(start + size)
        fields = {"parts": parts, "frozen": sorted(frozen), "shared": shared and asdict(shared)}
        return parsed_layout(json.dumps(fields, sort_keys=True))

    @cached_property
    def text(self) -> str:
        """Equal layouts have equal texts."""
        shared = self.shared and asdict(self.shared)
        return json.dumps({"parts": self.parts, "frozen": sorted(self.frozen), "shared": shared})

    @cached_property
    def row_bytes(self) -> int:
        return _aligned(max((part.end for part in self.parts), default=1))

    @cached_property
    def weights(self) -> dict[str, Part]:
        return {p.name: p for p in self.parts if not p.name.startswith(OPTIMIZER) and p.name != SCORES}

    @cached_property
    def optimizer(self) -> dict[str, Part]:
        return {p.name.removeprefix(OPTIMIZER): p for p in self.parts if p.name.startswith(OPTIMIZER)}

    @cached_property
    def scores(self) -> Part | None:
        return next((part for part in self.parts if part.name == SCORES), None)

    def hashes(self, row: Bytes) -> list[str]:
        """Return a row's `weights_sha256`, and the hash of all its bytes after the weights."""
        data = row.data
        weights = {name: (described, data[where]) for name, described, where in self._weights}
        digests = hashes.frozen_digests(weights, self.frozen, self.shared)
        return [hashes.tensors_sha256(weights, digests), hashes.sha256_of(data[self._end_of_weights :])]

    def own_file(self, row: Bytes, weights_sha256: str) -> bytes:
        """Return the file that the row's individual would have had by itself."""
        optimizer: Raw = {name: (_described(p), row[p.start : p.end]) for name, p in self.optimizer.items()}
        scores = row[self.scores.start : self.scores.end] if self.scores else None
        specs = {
            name: TensorSpec(dtype=dtype, shape=shape, data_ptr=row.ctypes.data + start, data_len=end - start)
            for name, dtype, shape, start, end in self.parts
        }
        metadata = hashes.metadata(weights_sha256, optimizer, scores, self.frozen, self.shared)
        return bytes(serialize(specs, metadata))

    @cached_property
    def _weights(self) -> list[tuple[str, str, slice]]:
        return [(name, _described(part), slice(part.start, part.end)) for name, part in self.weights.items()]

    @cached_property
    def _end_of_weights(self) -> int:
        return max((part.end for part in self.weights.values()), default=0)


@lru_cache(64)
def parsed_layout(text: str) -> Layout:
    fields = json.loads(text)
    parts = tuple(Part(name, dtype, tuple(shape), *span) for name, dtype, shape, *span in fields["parts"])
    return Layout(parts, frozenset(fields["frozen"]), fields["shared"] and Shared(**fields["shared"]))


@dataclass(frozen=True)
class StackFile:
    layout: Layout
    rows: Bytes
    """[row, byte]"""
    recorded: list[list[str]]
    """What `Layout.hashes` gave for each row when it was written."""

    @classmethod
    def read(cls, path: Path, shown: object) -> Self:
        """Read the rows without checking them. Messages call the file `shown`."""
        with reading(path, shown), safe_open(path, "np") as file:
            fields, rows = file.metadata() or {}, file.get_tensor(ROWS)
            recorded, layout = json.loads(fields["hashes"]), parsed_layout(fields["layout"])
            if rows.shape != (len(recorded), layout.row_bytes):
                raise ValueError("its rows do not have the recorded layout")
            if hashes.sha256_of(fields["layout"].encode()) != fields["layout_sha256"]:
                raise ValueError("its layout does not have the recorded hash")
            return cls(layout, rows, recorded)

    def is_sound(self, index: int) -> bool:
        return self.layout.hashes(self.rows[index]) == self.recorded[index]

    def check(self, index: int, weights_sha256: str, shown: object) -> None:
        if not (
            index < len(self.rows) and self.recorded[index][:1] == [weights_sha256] and self.is_sound(index)
        ):
            raise DamagedCheckpoint(f"{shown} is damaged: its tensors do not have the recorded hash")

    def specs(self) -> tuple[dict[str, TensorSpec], dict[str, str]]:
        """Return the arguments of safetensors' writers. They hold an address, so `self` must outlive them."""
        rows, text = self.rows, self.layout.text
        spec = TensorSpec(dtype="uint8", shape=rows.shape, data_ptr=rows.ctypes.data, data_len=rows.nbytes)
        fields = {"layout": text, "layout_sha256": hashes.sha256_of(text.encode())}
        return {ROWS: spec}, fields | {"hashes": json.dumps(self.recorded)}


@contextmanager
def reading(path: Path, shown: object) -> Iterator[None]:
    """Turn whatever goes wrong with a checkpoint's file in the block into an error that names it."""
    try:
        path.open("rb").close()  # safetensors calls every file that it cannot open missing.
        yield
    except FileNotFoundError as error:
        raise DamagedCheckpoint(f"{shown} is missing") from error
    except (OSError, SafetensorError, ValueError, TypeError, KeyError) as error:
        if number := error_number(error):
            kind = WorkerFault if number in MOUNT_FAULTS else DamagedCheckpoint
            raise kind(f"{shown} cannot be read: {os.strerror(number)}") from error
        raise DamagedCheckpoint(f"{shown} is damaged: {error}") from error


def _described(part: Part) -> str:
    return f"{part.dtype}{list(part.shape)}"


def _aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT
