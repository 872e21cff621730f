"""Quicker kernels for evaluating one float32 model on a CPU. Shapes choose among them, and no timing does."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from evo.organisms.stacking import native, products
from evo.organisms.stacking.attention import attention
from evo.organisms.stacking.kernels import Replacing, is_by_row

# Outside these, torch's own choice is as quick or quicker.
_HEAD_SIZES, _PLACES, _SCORES = range(1, 16), range(1, 65), range(2**16, 2**20)
_LEAST_PRODUCTS, _LEAST_IN_ONEDNN = 2**19, 2**21


def quick_kernels(model: nn.Module) -> AbstractContextManager[object]:
    """Not for torch's own transformer layers, which would leave their fused path.

    The organism is not searched for those: what it has loaded so far differs between workers.
    """
    is_fused = any(isinstance(module, nn.MultiheadAttention) for module in model.modules())
    return nullcontext() if is_fused else Replacing(_REPLACEMENTS)


def _is_plain_call(*values: object) -> bool:
    """Whether they are float32 numbers on the CPU, and nothing follows what is done with them."""
    if torch.compiler.is_compiling() or torch._C._is_tracing() or is_in_torch_dispatch_mode():
        return False
    return not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")) and all(
        isinstance(value, Tensor)
        and type(value) in (Tensor, nn.Parameter)
        and (value.dtype, value.layout) == (torch.float32, torch.strided)
        and value.is_cpu
        and not (value.is_nested or is_by_row(value))
        and forward_ad.unpack_dual(value).tangent is None
        for value in values
    )


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    """With oneDNN or in C, as torch's usual BLAS, MKL, leaves AVX-512 unused on AMD's processors."""
    if (
        not options
        and _is_plain_call(input, weight, *([] if bias is None else [bias]))
        and input.dim() >= weight.dim() == 2
        and (work := input.numel() * weight.shape[0]) >= _LEAST_PRODUCTS
        and input.shape[-1] == weight.shape[1]
        and (weight.is_contiguous() or weight.T.is_contiguous())  # oneDNN is slow on a slice.
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
    ):
        is_large = work >= _LEAST_IN_ONEDNN and torch.backends.mkldnn.enabled
        return products.linear(_in_onednn if is_large else functional.linear, input, weight, bias)
    return functional.linear(input, weight, bias, **options)


def _in_onednn(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    found: Tensor = torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
    return found


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """In place of torch's fused kernel alone, whose layout a `view` may rely on."""
    if (
        attn_mask is None
        and not dropout_p
        and _is_plain_call(query, key, value)
        and query.dim() == 4
        and query.shape == key.shape == value.shape
        and key.shape[3] in _HEAD_SIZES
        and (places := key.shape[2]) in _PLACES
        and key.shape[:3].numel() * places in _SCORES
        and query.stride(3) == key.stride(3) == value.stride(3) == 1
        and torch.backends.cuda.flash_sdp_enabled()  # It holds for a CPU too.
    ):
        return attention(query, key, value, is_causal, options.get("scale"))
    return functional.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, **options
    )


_REPLACEMENTS: dict[object, Callable[..., Any]] = {functional.scaled_dot_product_attention: _attention}
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
if _HAS_AVX512 and torch.backends.mkldnn.is_available() and not native.is_intel():
    _REPLACEMENTS[functional.linear] = _linear
