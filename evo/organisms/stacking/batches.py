"""Users' batches as tensors, and those of several lives as one."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils import _pytree as pytree

from evo.organisms.stacking.refusal import Unstackable


class Form(NamedTuple):
    """What all of an organism's batches have in common."""

    structure: pytree.TreeSpec
    shapes: list[tuple[torch.dtype, torch.Size]]
    devices: list[torch.device]

    @classmethod
    def of(cls, batch: Any) -> "Form":
        parts, structure = pytree.tree_flatten(batch)
        tensors = [_tensor(part) for part in parts]
        return cls(structure, [(own.dtype, own.shape) for own in tensors], [own.device for own in tensors])

    def difference(self, index: int, other: Tensor) -> str:
        """Of a leaf that does not fit."""
        places, _ = pytree.tree_flatten_with_path(self.structure.unflatten(range(len(self.shapes))))
        path, (kind, shape) = places[index][0], self.shapes[index]
        said = f"draw_batch() does not always give the same shapes and types: batch{pytree.keystr(path)} is"
        if shape != other.shape:
            return f"{said} of shape {list(shape)} or {list(other.shape)}, so pad it"
        return f"{said} {kind} or {other.dtype}"


class Batches:
    """One for each row of a stack, in tensors that are filled anew at each step."""

    def __init__(self, form: Form, rows: int) -> None:
        self._form, self._empty = form, set(range(rows))
        self._tables = [
            torch.empty(rows, *shape, dtype=kind, device=device)
            for (kind, shape), device in zip(form.shapes, form.devices, strict=True)
        ]
        self._arrays: dict[int, NDArray[Any]] = {}
        """Of the tables that have taken an array, as NumPy copies a small one in a tenth of torch's time."""
        self._whole, self._first = form.structure.unflatten(self._tables), rows

    def put(self, row: int, batch: Any) -> None:
        """Its values, as the next draw may refill its tensors. A dict's keys may come in any order."""
        try:
            parts = self._form.structure.flatten_up_to(batch)
        except ValueError:
            raise Unstackable("draw_batch() does not always give the same tuples, lists and keys") from None
        for index, part in enumerate(parts):
            array = self._arrays.get(index) if isinstance(part, np.ndarray) else None
            if array is not None and part.dtype == array.dtype and part.shape == array.shape[1:]:
                array[row] = part
                continue
            table, tensor = self._tables[index], _tensor(part)
            if (tensor.dtype, tensor.shape) != self._form.shapes[index]:
                raise Unstackable(self._form.difference(index, tensor))
            if tensor.layout != torch.strided:
                raise Unstackable("draw_batch() gives a sparse tensor")
            table[row] = tensor.detach()
            if isinstance(part, np.ndarray) and table.is_cpu:
                self._arrays[index] = table.numpy()
        self._empty.discard(row)
        self._first = min(self._first, row)

    def whole(self) -> Any:
        """As one batch, by row. An empty row gets the first one's."""
        for row in self._empty:
            for table in self._tables:
                table[row] = table[self._first]
        return self._whole


def moved(batch: Any, device: torch.device) -> Any:
    return pytree.tree_map(lambda part: _tensor(part).to(device), batch)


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
