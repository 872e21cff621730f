"""The operations that `torch.func.vmap` would get wrong without a word. Each is replaced or refused."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from evo.trainers.faults import Unstackable
from evo.trainers.stack import recurrent
from evo.trainers.torch_internals import standard_gamma


@contextmanager
def unfused(model: nn.Module) -> Iterator[None]:
    """Enter this around all calls of a table. vmap has no rules for fused attention and recurrent layers."""
    was_fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH), recurrent.unflattened(model), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")  # `evoctl check` times it.
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fused)


def replacing_operations() -> TorchFunctionMode:
    """torch.compile cannot trace every model under a function mode, so it has `replace_in_graph` instead."""
    return _Replacements()


def replace_in_graph(graph: torch.fx.Graph) -> None:
    """The other replacements only refuse, which the uncompiled trial has done, or cannot be compiled."""
    for node in graph.find_nodes(op="call_function", target=functional.embedding):
        node.target = _embedding


def _is_by_row(value: object) -> bool:
    """Return whether this is a tensor of vmap's, which has other values in each row."""
    return isinstance(value, Tensor) and torch.func.debug_unwrap(value) is not value


def _requires_grad(tensor: Tensor) -> bool:
    """vmap's tensors all say no, so a penalty on the parameters that train would have no terms."""
    if not tensor.requires_grad and _is_by_row(tensor) and torch.func.debug_unwrap(tensor).requires_grad:
        raise Unstackable("it asks which tensors require a gradient")
    return tensor.requires_grad


def _set_requires_grad(tensor: Tensor, wanted: bool) -> None:
    """vmap would ignore it."""
    if _is_by_row(tensor):
        raise Unstackable("it sets requires_grad: leave that out, and detach what should get no gradient")
    tensor.requires_grad = wanted


def _register_hook(*_: object) -> NoReturn:
    raise Unstackable("it puts a hook on a gradient")


def _empty(*size: Any, **options: Any) -> Tensor:
    """Each row needs its own, as torch.distributions fills it with random numbers."""
    if not options.keys() <= {"dtype", "device"} or not size:
        return torch.empty(*size, **options)
    return torch.rand(0, **options | {"dtype": None}).new_empty(*size, dtype=options.get("dtype"))


def _sample(name: str, sampler: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """The rows share a generator, from which such a sampler takes more or fewer numbers by its arguments."""
    if any(map(_is_by_row, (*args, *kwargs.values()))):
        raise Unstackable(f"a row's {name} samples would depend on the others: draw them in draw_batch()")
    return sampler(*args, **kwargs)


def _embedding(
    input: Tensor, weight: Tensor, padding_idx: int | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    """vmap joins the rows' tables. An index past one would reach the next, and only the first be padded."""
    indices = torch.arange(len(weight), device=input.device)
    checked = indices.gather(0, input.flatten().long()).view(input.shape)
    vectors = functional.embedding(checked, weight, None, *args, **kwargs)
    if padding_idx is None:
        return vectors
    return torch.where((input == padding_idx % len(weight))[..., None], vectors.detach(), vectors)


_SAMPLERS: dict[str, Callable[..., Tensor]] = {
    "Poisson": torch.poisson,
    "binomial": torch.binomial,
    "gamma": standard_gamma,
}
_REQUIRES_GRAD: Any = Tensor.requires_grad
_REPLACEMENTS: dict[object, Callable[..., Any]] = {
    **recurrent.REPLACEMENTS,
    **{sampler: partial(_sample, name, sampler) for name, sampler in _SAMPLERS.items()},
    _REQUIRES_GRAD.__get__: _requires_grad,
    _REQUIRES_GRAD.__set__: _set_requires_grad,
    Tensor.register_hook: _register_hook,
    torch.empty: _empty,
    functional.embedding: _embedding,
}


class _Replacements(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _REPLACEMENTS.get(func, func)(*args, **kwargs or {})
