"""The checkpoints of a stack, as one table of bytes on any device.

A row needs no objects of its own, so that inheriting, copying and storing cost a few calls for all rows.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors import serialize
from torch import Tensor

from evo.storage import model_state, weight_files
from evo.storage.hashes import OPTIMIZER, SCORES
from evo.storage.model_state import Tensors
from evo.storage.run import StoredRun, shared_name
from evo.storage.stack_files import Layout, Part, StackFile
from evo.storage.weights import FLOATS, Checkpoint, write_tensors


@dataclass(frozen=True, eq=False)
class Stack:
    """Nobody changes its rows. To be hashed or written, they must be on the host."""

    layout: Layout
    rows: Tensor
    """[row, byte]"""

    @classmethod
    def of(cls, tables: Checkpoint, rows: slice | Tensor, count: int, device: torch.device) -> Self:
        """Copy `count` rows out of tensors [row, ...] on the device. The scores have only those rows."""
        tensors = {**tables.weights, **{OPTIMIZER + name: table for name, table in tables.optimizer.items()}}
        tensors = {name: table.detach()[rows] for name, table in tensors.items()}
        if tables.scores is not None:
            tensors[SCORES] = torch.from_numpy(tables.scores)
        specs = [
            (name, model_state.dtype_name(table.dtype), tuple(table.shape[1:]), table.nbytes // count)
            for name, table in tensors.items()
        ]
        layout = Layout.of(specs, tables.frozen, tables.shared)
        stack = cls(layout, torch.zeros(count, layout.row_bytes, dtype=torch.uint8, device=device))
        for part in layout.parts:
            stack.table(part).copy_(tensors[part.name])
        return stack

    @classmethod
    def of_file(cls, file: StackFile) -> Self:
        return cls(file.layout, torch.from_numpy(file.rows))

    def __len__(self) -> int:
        return self.rows.shape[0]

    def table(self, part: Part) -> Tensor:
        """Return one of the tensors for all rows, as a view [row, ...]."""
        dtype, shape = getattr(torch, part.dtype), (len(self), *part.shape)
        if part.start == part.end:
            return self.rows.new_empty(shape, dtype=dtype)
        return self.rows[:, part.start : part.end].view(dtype).view(shape)

    def tables(self, parts: Mapping[str, Part]) -> Tensors:
        return {name: self.table(part) for name, part in parts.items()}

    def member(self, index: int) -> Checkpoint:
        layout, scores = self.layout, None if self._scores is None else self._scores[index]
        weights, optimizer = _Row(self, index, layout.weights), _Row(self, index, layout.optimizer)
        return Checkpoint(weights, optimizer, layout.frozen, layout.shared, scores)

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, rows=change(self.rows))

    @property
    def accelerator(self) -> torch.device | None:
        return None if self.rows.is_cpu else self.rows.device

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes

    @cached_property
    def file(self) -> StackFile:
        """The rows with their hashes."""
        rows = self.rows.numpy()
        return StackFile(self.layout, rows, [self.layout.hashes(row) for row in rows])

    @cached_property
    def has_nan(self) -> list[bool]:
        found = torch.zeros(len(self), dtype=torch.bool, device="cpu")
        for table in self.tables(self.layout.weights).values():
            if table.dtype in FLOATS and table.numel() and table.sum().isnan():
                found |= table.isnan().reshape(len(self), -1).any(1)
        return found.tolist()

    def write(self, path: Path) -> None:
        write_tensors(path, *self.file.specs())

    def encoded(self) -> bytes:
        return bytes(serialize(*self.file.specs()))

    @cached_property
    def _scores(self) -> np.ndarray | None:
        return self.table(self.layout.scores).cpu().numpy() if self.layout.scores else None


class _Row(Mapping[str, Tensor]):
    """Some of a row's tensors by name. Each is a view that is made when it is asked for."""

    def __init__(self, stack: Stack, index: int, parts: Mapping[str, Part]) -> None:
        self.stack, self.index, self._parts = stack, index, parts

    def __getitem__(self, name: str) -> Tensor:
        return self.stack.table(self._parts[name])[self.index]

    def __contains__(self, name: object) -> bool:
        return name in self._parts

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)


def read_individual(run: StoredRun, row: Mapping[str, Any]) -> Checkpoint:
    """Return an individual's whole model, from whichever files hold it."""
    found = weight_files.Finder(run).find(row)
    if isinstance(found, str):
        own = Checkpoint.stored(run, found, row["weights_sha256"])
    else:
        own = Stack.of_file(found[0]).member(found[1]).map(torch.clone)
    if own.shared is None:
        return own
    common = Checkpoint.stored(run, shared_name(own.shared.sha256), own.shared.sha256).weights
    taken = {name: common[name] for name in own.shared.digests}
    return Checkpoint({**own.weights, **taken}, own.optimizer, own.frozen | taken.keys())


def layout_of(checkpoint: Checkpoint) -> Layout | None:
    """Return the layout of the stack that a checkpoint is a member of, if it is one."""
    return checkpoint.weights.stack.layout if isinstance(checkpoint.weights, _Row) else None


def gathered(checkpoints: Sequence[Checkpoint]) -> Iterator[tuple[list[int], Stack]]:
    """Join the members of stacks among these. Yield their indices and a stack for each layout and device."""
    alike: dict[object, dict[int, _Row]] = defaultdict(dict)
    for index, row in enumerate(checkpoint.weights for checkpoint in checkpoints):
        if isinstance(row, _Row):
            alike[row.stack.layout.text, row.stack.rows.is_cpu][index] = row
    for rows in alike.values():
        yield list(rows), _joined(list(rows.values()))


def _joined(rows: list[_Row]) -> Stack:
    first, indices = rows[0].stack, [row.index for row in rows]
    if any(row.stack is not first for row in rows):
        return Stack(first.layout, torch.stack([row.stack.rows[row.index] for row in rows]))
    return first if indices == list(range(len(first))) else Stack(first.layout, first.rows[indices])
