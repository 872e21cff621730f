"""Users' batches as tensors, and those of several lives as one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from evo.organisms.stacking.refusal import Unstackable


class Form(NamedTuple):
    """What all of an organism's batches have in common."""

    structure: pytree.TreeSpec
    shapes: list[tuple[torch.dtype, torch.Size]]

    @classmethod
    def of(cls, batch: Any) -> "Form":
        parts, structure = pytree.tree_flatten(batch)
        return cls(structure, [(tensor.dtype, tensor.shape) for tensor in map(_tensor, parts)])

    def leaves(self, batch: Any) -> list[Tensor]:
        """In this form's order, whatever that of a dict's keys. Copies, as a draw may refill a tensor."""
        try:
            parts = self.structure.flatten_up_to(batch)
        except ValueError:
            raise Unstackable("draw_batch() does not always give the same tuples, lists and keys") from None
        tensors = [part.detach().clone() if isinstance(part, Tensor) else _tensor(part) for part in parts]
        if (shapes := [(tensor.dtype, tensor.shape) for tensor in tensors]) != self.shapes:
            raise Unstackable(self._difference(shapes))
        return tensors

    def _difference(self, shapes: list[tuple[torch.dtype, torch.Size]]) -> str:
        places, _ = pytree.tree_flatten_with_path(self.structure.unflatten(range(len(shapes))))
        path, index = next((path, index) for path, index in places if shapes[index] != self.shapes[index])
        (kind, shape), (other_kind, other_shape) = self.shapes[index], shapes[index]
        said = f"draw_batch() does not always give the same shapes and types: batch{pytree.keystr(path)} is"
        if shape != other_shape:
            return f"{said} of shape {list(shape)} or {list(other_shape)}, so pad it"
        return f"{said} {kind} or {other_kind}"


def moved(batch: Any, device: torch.device) -> Any:
    return pytree.tree_map(lambda part: _tensor(part).to(device), batch)


def by_leaf(drawn: Mapping[int, list[Tensor]], rows: int) -> list[tuple[Tensor, ...]]:
    """Each leaf of all rows. An empty row gets the first life's."""
    return list(zip(*(drawn.get(row) or drawn[min(drawn)] for row in range(rows)), strict=True))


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
