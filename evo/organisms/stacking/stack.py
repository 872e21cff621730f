"""Models of one shape as the rows of one. A row's bits depend on its place and on the number of rows alone.

They do depend on those, as a kernel rounds the end of a tensor differently and is chosen by shape.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from evo.organisms.blame import is_out_of_memory
from evo.organisms.stacking.kernels import stackable_kernels

Function = Callable[[Any, Any], Any]
"""Of a model and a batch."""
Gradients = Sequence[Tensor | None]
"""Of a stack's leaves. None for one that the loss does not depend on."""


class Unstackable(TypeError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"the model cannot be stacked, as {cause}. With stack_size = 1 each trains alone")
        self.cause = cause


class Stack:
    def __init__(self, models: Mapping[int, nn.Module], rows: int) -> None:
        """`models` are by row. All run the code of the first, whose copies fill the other rows.

        Raises Unstackable.
        """
        self.models, self.model = models, next(iter(models.values()))
        _check(self.model)
        own = {row: _tensors(model) for row, model in models.items()}
        like = next(iter(own.values()))
        _check_alike(list(models.values()))
        names = {id(tensor): name for name, tensor in like.items()}
        self._places = {
            f"{prefix}.{key}": names[id(tensor)]
            for prefix, module in self.model.named_modules(prefix="model")
            for key, tensor in (module._parameters | module._buffers).items()
            if tensor is not None
        }
        """Each attribute that holds a tensor, with that tensor's name."""
        self._own, self._caller = own, _Caller(self.model)
        self.trained = [name for name, tensor in like.items() if tensor.requires_grad]
        self._shapes = [like[name].shape for name in self.trained]
        filled = [own.get(row, like) for row in range(rows)]
        with torch.no_grad():
            parts = [tensors[name].flatten() for tensors in filled for name in self.trained]
            self.weights = torch.cat(parts).view(rows, -1) if parts else torch.empty(rows, 0)
            """[row, number], of all that train."""
            others = {n: torch.stack([t[n] for t in filled]) for n in like if not like[n].requires_grad}
        self.leaves = [view.requires_grad_() for view in self.views(self.weights)]
        self._state = dict(zip(self.trained, self.leaves, strict=True)) | others

    @property
    def untrained(self) -> list[Tensor]:
        """The rows' buffers and frozen parameters."""
        return [tensor for tensor in self._state.values() if not tensor.requires_grad]

    def views(self, table: Tensor) -> list[Tensor]:
        """Of a table like `weights`, or of one of its rows: a part in the shape of each trained tensor."""
        parts = table.split([shape.numel() for shape in self._shapes], -1) if self._shapes else ()
        return [p.view((*table.shape[:-1], *shape)) for p, shape in zip(parts, self._shapes, strict=True)]

    def call(self, function: Function, batch: Any, draws: Literal["same", "different"]) -> Any:
        """The function's results, by row. With "different", each row has a batch and dropout of its own."""

        def one(state: dict[str, Tensor], own: Any) -> tuple[Any, dict[str, Tensor]]:
            given = {place: state[name] for place, name in self._places.items()}
            result = torch.func.functional_call(self._caller, given, (function, own), tie_weights=False)
            # A module may assign a new tensor to its buffer.
            return result, {n: given[p].detach() for p, n in self._places.items() if given[p] is not state[n]}

        in_dims = (0, 0 if draws == "different" else None)
        with stackable_kernels():
            result, assigned = torch.func.vmap(one, in_dims, randomness=draws)(self._state, batch)
        self._state |= {name: tensor.clone() for name, tensor in assigned.items()}
        return result

    def gradients(self, function: Function, batch: Any) -> Gradients:
        """Of each row's own loss."""
        losses = self.call(function, batch, "different")
        if losses.numel() != len(self.weights):
            raise TypeError(f"the loss must be one number, not {list(losses.shape[1:])}")
        found = torch.autograd.grad(losses.sum(), self.leaves, allow_unused=True)
        if any(gradient is not None and gradient.is_sparse for gradient in found):
            raise Unstackable("it has sparse gradients")
        return found

    def hand_back(self) -> None:
        """Writes each row into its model. A frozen tensor may be the organism's, and is left alone."""
        with torch.no_grad():
            for name, stacked in self._state.items():
                for row, own in self._own.items():
                    if stacked.requires_grad or not torch.equal(own[name], stacked[row]):
                        own[name].copy_(stacked[row])


@contextmanager
def blaming_the_stack(alone: Callable[[], object]) -> Iterator[None]:
    """An error in the block becomes Unstackable, unless `alone` raises one too, which is then the user's."""
    try:
        yield
    except (Unstackable, torch.AcceleratorError):
        raise
    except (RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        alone()
        said = " ".join(str(error).removeprefix("vmap: ").split()).partition(". ")[0].rstrip(".")
        raise Unstackable(f"torch.func.vmap says: {said}").with_traceback(error.__traceback__) from error


class _Caller(nn.Module):
    """`functional_call` can call nothing but a module."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Function, batch: Any) -> Any:
        return function(self.model, batch)


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _check(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            raise Unstackable(f"{name or 'it'} has extra state, of which a stack would have only one")
    for name, tensor in _tensors(model).items():
        if is_lazy(tensor):
            raise Unstackable(f"{name} is lazy: call the model once in build()")
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            raise Unstackable(f"{name} has a hook on its gradient")
    types = {parameter.dtype for parameter in model.parameters() if parameter.requires_grad}
    if len(types) > 1 or any(dtype.is_complex for dtype in types):
        raise Unstackable("the parameters that train are not all of one real type")


def _check_alike(models: Sequence[nn.Module]) -> None:
    """All rows run the first model's code, with its attributes."""
    trained = [
        id(parameter) for model in models for parameter in model.parameters() if parameter.requires_grad
    ]
    if len(set(trained)) < len(trained):
        raise Unstackable("build() gives several models the same parameters")
    for (name, first), *others in zip(*(model.named_modules() for model in models), strict=False):
        # A hook, as weight_norm's, sets its attribute anew before each call.
        for key, value in () if first._forward_pre_hooks else vars(first).items():
            if isinstance(value, Tensor | np.ndarray | int | float | str) and not all(
                _is_equal(value, vars(other).get(key, value)) for _, other in others
            ):
                raise Unstackable(f"the attribute {key} of {name or 'the model'} differs: make it a buffer")


def _is_equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor):
        return isinstance(second, Tensor) and torch.equal(first, second)
    return first is second or bool(
        np.array_equal(first, second) if isinstance(first, np.ndarray) else first == second
    )
