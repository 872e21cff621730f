"""Saying why a model cannot be stacked."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from evo.organisms.blame import is_out_of_memory

_ESCAPED = (
    "a tensor of batch_loss() is used after that has returned, as by activation checkpointing, an optimiser "
    "or a cache on the organism"
)


class Unstackable(Exception):
    def __init__(self, cause: str, *, is_certain: bool = True) -> None:
        super().__init__(cause)
        self.cause, self.way = cause, "With stack_size = 1 each trains alone"
        self.is_certain = is_certain
        """Else it may be one individual's error, which other random numbers did not bring out again."""

    def __str__(self) -> str:
        return f"the model cannot be stacked, as {self.cause}. {self.way}"


@contextmanager
def blaming_the_stack(alone: Callable[[], object]) -> Iterator[None]:
    """An error in the block becomes Unstackable, unless `alone` raises one too, which is then the user's."""
    try:
        yield
    except torch.AcceleratorError:
        raise
    except (RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        alone()
        said = " ".join(str(error).removeprefix("vmap: ").split()).partition(". ")[0].rstrip(".")
        cause = _ESCAPED if _has_escaped(error) else f"torch.func.vmap says: {said}"
        raise Unstackable(cause, is_certain=False).with_traceback(error.__traceback__) from error


@contextmanager
def refusing_escapes() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not _has_escaped(error):
            raise
        raise Unstackable(_ESCAPED).with_traceback(error.__traceback__) from error


def _has_escaped(error: Exception) -> bool:
    return "may have escaped" in str(error)


def taken_from_elsewhere(name: str) -> str:
    """The cause, for a tensor of the first model's that a call uses in place of the stack's."""
    return f"the loss takes {name} from a list or a closure, and not from its module"


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def check_stackable(models: Sequence[nn.Module]) -> None:
    for name, module in models[0].named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise Unstackable(f"{name or 'it'} is compiled by torch.jit")
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            raise Unstackable(f"{name or 'it'} has extra state, of which a stack would have only one")
        if module._backward_hooks or module._backward_pre_hooks:
            raise Unstackable(f"{name or 'it'} has a hook on its gradient")
    for name, tensor in tensors_of(models[0]).items():
        if is_lazy(tensor):
            raise Unstackable(f"{name} is lazy: call the model once in build()")
        if tensor.layout != torch.strided:
            raise Unstackable(f"{name} is sparse: if all share it, make it a plain attribute")
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            raise Unstackable(f"{name} has a hook on its gradient")
    trained = [parameter for model in models for parameter in model.parameters() if parameter.requires_grad]
    types = {parameter.dtype for parameter in trained}
    if len(types) > 1 or any(dtype.is_complex for dtype in types):
        raise Unstackable("the parameters that train are not all of one real type")
    if len(set(map(id, trained))) < len(trained):
        raise Unstackable("build() gives several models the same parameters")
