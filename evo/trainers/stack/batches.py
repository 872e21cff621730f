"""Users' batches as tensors, and those of a stack's rows as one."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evo.trainers.faults import Unstackable
from evo.trainers.torch_internals import pytree

_MOST_BYTES = 2**26
_MOST_STEPS = 256


class Form:
    """What all of an organism's batches have in common: their structure, shapes and types."""

    def __init__(self, batch: Any) -> None:
        parts, self.structure = pytree.tree_flatten(batch)
        self.examples = [_tensor(part) for part in parts]
        self._is_flat = (
            type(batch) is tuple and all(map(operator.is_, batch, parts)) and len(batch) == len(parts)
        )

    def parts(self, batch: Any) -> Sequence[Any]:
        """Return a batch's leaves. A dict's keys may come in any order. This runs for each row and step."""
        if self._is_flat and type(batch) is tuple and len(batch) == len(self.examples):
            return batch
        try:
            return self.structure.flatten_up_to(batch)
        except ValueError:
            raise Unstackable("draw_batch() does not always give the same tuples, lists and keys") from None

    def steps_at_once(self, rows: int) -> int:
        """Return for how many steps the batches of a stack are drawn ahead."""
        step_bytes = rows * sum(example.nbytes for example in self.examples)
        return min(max(_MOST_BYTES // max(step_bytes, 1), 1), _MOST_STEPS)

    def misfit(self, index: int, other: Tensor) -> str:
        paths, _ = pytree.tree_flatten_with_path(self.structure.unflatten(self.examples))
        path, example = paths[index]
        said = f"draw_batch() does not always give the same shapes and types: batch{pytree.keystr(path)} is"
        if example.shape != other.shape:
            return f"{said} of shape {list(example.shape)} or {list(other.shape)}, so pad it"
        return f"{said} {example.dtype} or {other.dtype}"


class Batches:
    """The batches of some steps, as tensors [step, row, ...] that go to the device in one copy each."""

    def __init__(self, form: Form, steps: int, rows: int, device: torch.device) -> None:
        self._form, self._steps, self._rows, self._device = form, steps, rows, device
        self._tables = [
            example.new_empty(
                (steps, rows, *example.shape), pin_memory=example.is_cpu and device.type == "cuda"
            )
            for example in form.examples
        ]
        self._arrays: dict[int, np.ndarray] = {}
        """The tables that have taken an array. NumPy copies a small one in a tenth of torch's time."""

    def put(self, step: int, row: int, batch: Any) -> None:
        """Copy a batch in, as the next draw may refill its tensors."""
        for index, part in enumerate(self._form.parts(batch)):
            array = self._arrays.get(index) if isinstance(part, np.ndarray) else None
            if array is not None and part.dtype == array.dtype and part.shape == array.shape[2:]:
                array[step, row] = part
                continue
            table, tensor = self._tables[index], _tensor(part)
            if (tensor.dtype, tensor.shape) != (table.dtype, table.shape[2:]):
                raise Unstackable(self._form.misfit(index, tensor))
            if tensor.layout != torch.strided:
                raise Unstackable("draw_batch() gives a sparse tensor")
            table[step, row] = tensor.detach()
            if isinstance(part, np.ndarray) and table.is_cpu:
                self._arrays[index] = table.numpy()

    def by_step(self, filled: Collection[int]) -> list[Any]:
        """Return each step's batch on the device. A row that is not `filled` gets the first one's."""
        self._fill_other_rows(filled)
        tables = [table.to(self._device, non_blocking=True) for table in self._tables]
        # Freeing pinned memory after a device-side assert would abort the process, so it goes at once.
        self._tables, self._arrays = [], {}
        return [
            self._form.structure.unflatten([table[step] for table in tables]) for step in range(self._steps)
        ]

    def _fill_other_rows(self, filled: Collection[int]) -> None:
        first = next(iter(filled))
        for row in set(range(self._rows)).difference(filled):
            for table in self._tables:
                table[:, row] = table[:, first]


def moved(batch: Any, device: torch.device) -> Any:
    return pytree.tree_map(lambda part: _tensor(part).to(device), batch)


def row_of(batch: Any, row: int) -> Any:
    return pytree.tree_map(lambda part: part[row], batch)


def _tensor(part: Any) -> Tensor:
    """An array is copied, as torch takes neither a read-only one nor one that runs backwards."""
    if isinstance(part, np.ndarray):
        return torch.from_numpy(part.copy())
    try:
        return torch.as_tensor(part)
    except (TypeError, RuntimeError, ValueError):
        raise TypeError(
            f"a batch may hold arrays, tensors and numbers, not a {type(part).__name__}"
        ) from None
