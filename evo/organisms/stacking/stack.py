"""Models of one shape as the rows of one. A row's bits depend on its place and on the number of rows alone.

They do depend on those, as a kernel rounds the end of a tensor differently and is chosen by shape.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn

from evo.organisms.stacking.attributes import Assignments
from evo.organisms.stacking.differences import Differences
from evo.organisms.stacking.kernels import stackable_kernels
from evo.organisms.stacking.recurrent import unflattened
from evo.organisms.stacking.refusal import Unstackable, check_stackable, taken_from_elsewhere, tensors_of

Function = Callable[[Any, Any], Any]
"""Of a model and a batch."""
Gradients = Sequence[Tensor | None]
"""Of a stack's leaves. None for one that the loss does not depend on."""


class Stack:
    def __init__(self, models: Mapping[int, nn.Module], rows: int, *, trains: bool = True) -> None:
        """`models` are by row. All run the code of the first, whose copies fill the other rows.

        Raises Unstackable.
        """
        self.models, self.model = models, next(iter(models.values()))
        check_stackable(listed := list(models.values()))
        own = {row: tensors_of(model) for row, model in models.items()}
        self.differences, self.assignments = Differences(listed), Assignments(models, own)
        like = next(iter(own.values()))
        names = {id(tensor): name for name, tensor in like.items()}
        self._places = {
            f"{prefix}.{key}": names[id(tensor)]
            for prefix, module in self.model.named_modules(prefix="model")
            for key, tensor in (module._parameters | module._buffers).items()
            if tensor is not None
        }
        """Each attribute that holds a tensor, with that tensor's name."""
        self.own, self._caller = own, _Caller(self.model)
        """By row, each model's own tensors."""
        self.trained = [name for name, tensor in like.items() if trains and tensor.requires_grad]
        """Empty for an evaluation, whose layout must not depend on what the first model has frozen."""
        self._shapes = [like[name].shape for name in self.trained]
        filled = [own.get(row, like) for row in range(rows)]
        with torch.no_grad():
            parts = [tensors[name].flatten() for tensors in filled for name in self.trained]
            self.weights = torch.cat(parts).view(rows, -1) if parts else torch.empty(rows, 0)
            """[row, number], of all that train."""
            others = {
                name: _stacked([tensors[name] for tensors in filled])
                for name, tensor in like.items()
                if not (trains and tensor.requires_grad)
            }
        self.leaves = [view.requires_grad_() for view in self.views(self.weights)]
        self.state = dict(zip(self.trained, self.leaves, strict=True)) | others
        """All tensors, by row."""
        self._originals = {name: like[name] for name in self.trained}

    @property
    def untrained(self) -> list[Tensor]:
        """The rows' buffers and frozen parameters."""
        return [tensor for tensor in self.state.values() if not tensor.requires_grad]

    def views(self, table: Tensor) -> list[Tensor]:
        """Of a table like `weights`, or of one of its rows: a part in the shape of each trained tensor."""
        parts = table.split([shape.numel() for shape in self._shapes], -1) if self._shapes else ()
        return [p.view((*table.shape[:-1], *shape)) for p, shape in zip(parts, self._shapes, strict=True)]

    def call(self, function: Function, batch: Any, draws: Literal["same", "different"]) -> Any:
        """The function's results, by row. With "different", each row has a batch and dropout of its own."""

        def watched(model: nn.Module, own: Any) -> Any:
            with self.differences if self.differences.exist else nullcontext():
                return function(model, own)

        def one(state: dict[str, Tensor], own: Any) -> tuple[Any, dict[str, Tensor]]:
            given = {place: state[name] for place, name in self._places.items()}
            result = torch.func.functional_call(self._caller, given, (watched, own), tie_weights=False)
            # A module may assign a new tensor to its buffer.
            return result, {n: given[p].detach() for p, n in self._places.items() if given[p] is not state[n]}

        in_dims = (0, 0 if draws == "different" else None)
        with self.assignments.noting(), unflattened(self.model), stackable_kernels():
            result, assigned = torch.func.vmap(one, in_dims, randomness=draws)(self.state, batch)
        self.state |= {name: tensor.clone() for name, tensor in assigned.items()}
        return result

    def gradients(self, function: Function, batch: Any) -> Gradients:
        """Of each row's own loss."""
        losses = self.call(function, batch, "different")
        if losses.numel() != len(self.weights):
            raise TypeError(f"the loss must be one number, not {list(losses.shape[1:])}")
        originals = {name: tensor for name, tensor in self._originals.items() if tensor.requires_grad}
        found = torch.autograd.grad(losses.sum(), [*self.leaves, *originals.values()], allow_unused=True)
        found, stray = found[: len(self.leaves)], found[len(self.leaves) :]
        for name, gradient in zip(originals, stray, strict=True):
            if gradient is not None:
                raise Unstackable(taken_from_elsewhere(name))
        if any(gradient is not None and gradient.is_sparse for gradient in found):
            raise Unstackable("it has sparse gradients")
        return found

    def hand_back(self) -> None:
        """Writes each row into its model. A frozen tensor may be the organism's, and is left alone."""
        self.assignments.settle()
        with torch.no_grad():
            for name, stacked in self.state.items():
                for row, own in self.own.items():
                    if (own[name].shape, own[name].dtype) != (stacked.shape[1:], stacked.dtype):
                        owner, _, key = name.rpartition(".")
                        setattr(self.models[row].get_submodule(owner), key, stacked[row].clone())
                    elif stacked.requires_grad or not torch.equal(own[name], stacked[row]):
                        own[name].copy_(stacked[row])

    def finish(self) -> None:
        """Hands back, and refuses a change in training that has stayed in the first model."""
        self.hand_back()
        self.differences.look("make it a buffer, or keep a log on the organism")


def with_one_nan(gradient: Tensor, out: Tensor | None = None) -> Tensor:
    """A copy whose NaNs all have the same bits. A product's depend on the order of its factors."""
    return torch.nan_to_num(gradient, math.nan, math.inf, -math.inf, out=out)


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    """With plain strides, as vmap cannot follow channels_last."""
    joined = torch.stack([tensor.flatten() for tensor in tensors]).view(len(tensors), *tensors[0].shape)
    return joined.detach().requires_grad_(tensors[0].requires_grad)


class _Caller(nn.Module):
    """`functional_call` can call nothing but a module."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Function, batch: Any) -> Any:
        return function(self.model, batch)
