"""The operations that `torch.func.vmap` would get wrong, or take slowly."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C import _functorch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from evo.organisms.stacking import recurrent
from evo.organisms.stacking.refusal import Unstackable

REQUIRES_GRAD = vars(torch._C.TensorBase)["requires_grad"].__get__
_SET_REQUIRES_GRAD = vars(torch._C.TensorBase)["requires_grad"].__set__


@contextmanager
def stackable_kernels() -> Iterator[None]:
    """With torch's transformer layers off their fused path."""
    was_fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH), Replacing(_REPLACEMENTS), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")  # `evoctl check` times it.
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fused)


def is_by_row(value: object) -> bool:
    """Whether it is a tensor of vmap's, which has other values in each row."""
    return isinstance(value, Tensor) and torch.func.debug_unwrap(value) is not value


def row_of(tensor: Tensor, row: int) -> Tensor:
    """Of a tensor that a stack's call has left behind."""
    if not _functorch.is_batchedtensor(tensor):
        return tensor
    return _functorch.get_unwrapped(tensor).select(_functorch.maybe_get_bdim(tensor), row)


def _requires_grad(tensor: Tensor) -> bool:
    """vmap's tensors all say no, so that a penalty on the parameters that train would have no terms."""
    while _functorch.is_batchedtensor(tensor):  # Not those of torch.func.grad, which asks this too.
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.requires_grad


def _set_requires_grad(tensor: Tensor, wanted: bool) -> None:
    """vmap would ignore it."""
    if not is_by_row(tensor):
        tensor.requires_grad = wanted
    elif wanted != _requires_grad(tensor):
        raise Unstackable("it sets requires_grad: leave that out, and detach what should get no gradient")


def _register_hook(*_: object) -> NoReturn:
    raise Unstackable("it puts a hook on a gradient")


def _empty(*size: Any, **options: Any) -> Tensor:
    """One for each row, as torch.distributions fills it with random numbers."""
    if not options.keys() <= {"dtype", "device"} or not size:
        return torch.empty(*size, **options)
    return torch.rand(0, **options | {"dtype": None}).new_empty(*size, dtype=options.get("dtype"))


def _sampling(name: str, sampler: Callable[..., Tensor], *given: Any, **options: Any) -> Tensor:
    """The rows share a generator, from which such a sampler takes more or fewer numbers by its arguments."""
    if any(map(is_by_row, (*given, *options.values()))):
        raise Unstackable(f"a row's {name} samples would depend on the others: draw them in draw_batch()")
    return sampler(*given, **options)


def _embedding(
    input: Tensor, weight: Tensor, padding_idx: int | None = None, *more: Any, **options: Any
) -> Tensor:
    """vmap joins the rows' tables. An index past one would reach the next, and only the first be padded."""
    checked = (
        torch.arange(len(weight), device=input.device).gather(0, input.flatten().long()).view(input.shape)
    )
    found = functional.embedding(checked, weight, None, *more, **options)
    if padding_idx is None:
        return found
    return torch.where((input == padding_idx % len(weight))[..., None], found.detach(), found)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """vmap multiplies both terms by 1, which a CPU notices."""
    if bias is None or not input.is_cpu:
        return functional.linear(input, weight, bias)
    return input @ weight.t() + bias


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """torch's unfused one searches for queries that see nothing, which only a mask can make."""
    if attn_mask is not None or options or query.dtype != torch.float32:
        return functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, **options
        )
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    if is_causal:
        scores += torch.full(scores.shape[-2:], -math.inf, device=scores.device).triu(1)
    return functional.dropout(scores.softmax(-1), dropout_p) @ value


def _cross_entropy(input: Tensor, target: Tensor, **options: Any) -> Tensor:
    """vmap takes torch's apart in Python, at each call, and first imports SymPy for that."""
    reduction, ignored = options["reduction"], options["ignore_index"]
    is_plain = all(options[name] is None for name in ("weight", "size_average", "reduce"))
    is_plain &= not options["label_smoothing"] and reduction in ("none", "sum", "mean")
    if not (
        is_plain and target.dtype == torch.int64 and input.dim() == 2 and target.shape == input.shape[:1]
    ):
        return functional.cross_entropy(input, target, **options)
    counts = target != ignored
    losses = (-input.log_softmax(1).gather(1, (target * counts)[:, None])[:, 0]).where(counts, 0)
    return (
        losses
        if reduction == "none"
        else losses.sum() / counts.sum()
        if reduction == "mean"
        else losses.sum()
    )


_SAMPLERS: dict[str, Callable[..., Tensor]] = {
    "Poisson": torch.poisson,
    "binomial": torch.binomial,
    "gamma": torch._standard_gamma,
}
_REPLACEMENTS: dict[object, Callable[..., Any]] = {
    **recurrent.REPLACEMENTS,
    **{sampler: partial(_sampling, name, sampler) for name, sampler in _SAMPLERS.items()},
    REQUIRES_GRAD: _requires_grad,
    _SET_REQUIRES_GRAD: _set_requires_grad,
    Tensor.register_hook: _register_hook,
    torch.empty: _empty,
    functional.cross_entropy: _cross_entropy,
    functional.embedding: _embedding,
    functional.linear: _linear,
    functional.scaled_dot_product_attention: _attention,
}


class Replacing(TorchFunctionMode):
    def __init__(self, replacements: Mapping[object, Callable[..., Any]]) -> None:
        super().__init__()
        self._replacements = replacements

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._replacements.get(func, func)(*args, **kwargs or {})
