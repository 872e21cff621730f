"""Models of one shape as the rows of one. A row's bits depend on its place and on the number of rows alone.

They do depend on those, as a kernel rounds the end of a tensor differently and is chosen by shape.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parameter import is_lazy

from evo.organisms.blame import is_out_of_memory

Function = Callable[[Any, Any], Any]
"""Of a model and a batch."""


class Unstackable(TypeError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"the model cannot be stacked, as {cause}. With stack_size = 1 each trains alone")
        self.cause = cause


class Stack:
    def __init__(self, models: Mapping[int, nn.Module], rows: int) -> None:
        """`models` are by row. Copies of the first fill the other rows. Raises Unstackable."""
        self.models, self._first = models, next(iter(models.values()))
        _check(self._first)
        own = {row: _tensors(model) for row, model in models.items()}
        like = next(iter(own.values()))
        self._own, self._caller = own, _Caller(self._first)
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

    def views(self, table: Tensor) -> list[Tensor]:
        """Of a table like `weights`, or of one of its rows: a part in the shape of each trained tensor."""
        parts = table.split([shape.numel() for shape in self._shapes], -1) if self._shapes else ()
        return [p.view((*table.shape[:-1], *shape)) for p, shape in zip(parts, self._shapes, strict=True)]

    def call(self, function: Function, batch: Any, draws: Literal["same", "different"]) -> Any:
        """The function's results, by row. With "different", each row has a batch and dropout of its own."""

        def one(state: dict[str, Tensor], own: Any) -> Any:
            given = {f"model.{name}": tensor for name, tensor in state.items()}
            result = torch.func.functional_call(self._caller, given, (function, own))
            for name, tensor in state.items():  # A module may assign a new tensor to its buffer.
                if (now := given[f"model.{name}"]) is not tensor:
                    tensor.copy_(now.detach())
            return result

        in_dims = (0, 0 if draws == "different" else None)
        return torch.func.vmap(one, in_dims, randomness=draws)(self._state, batch)

    def hand_back(self) -> None:
        """Writes each row into its model."""
        with torch.no_grad():
            for name, stacked in self._state.items():
                for row, own in self._own.items():
                    own[name].copy_(stacked[row])


@contextmanager
def stackable_kernels() -> Iterator[None]:
    """torch's fused attention would take the rows one by one."""
    was_fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")  # `evoctl check` times it.
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast)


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
    types = {parameter.dtype for parameter in model.parameters() if parameter.requires_grad}
    if len(types) > 1 or any(dtype.is_complex for dtype in types):
        raise Unstackable("the parameters that train are not all of one real type")
