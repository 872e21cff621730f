"""The quickest call that does a recorded operation again, into the same tensors and with the same bits."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload

from evo.organisms.stacking import products
from evo.organisms.stacking.recording import Operation, is_in_place, tensors_in

Call = Callable[[], object]

_aten = torch.ops.aten
_WIDE = (torch.float32, torch.float64)
"""With 16 bits, torch's forms of one operation differ in where they round a number."""
_ARITHMETIC: dict[OpOverload, Callable[..., Tensor]] = {
    **dict.fromkeys((_aten.add.Tensor, _aten.add.Scalar, _aten.add_.Tensor, _aten.add_.Scalar), torch.add),
    **dict.fromkeys((_aten.sub.Tensor, _aten.sub.Scalar, _aten.sub_.Tensor, _aten.sub_.Scalar), torch.sub),
    **dict.fromkeys((_aten.mul.Tensor, _aten.mul.Scalar, _aten.mul_.Tensor, _aten.mul_.Scalar), torch.mul),
    **dict.fromkeys((_aten.div.Tensor, _aten.div.Scalar, _aten.div_.Tensor, _aten.div_.Scalar), torch.div),
}
_FUNCTIONS: dict[OpOverload, Callable[..., Tensor]] = {
    _aten.exp.default: torch.exp,
    _aten.gather.default: torch.gather,
    _aten.mean.dim: torch.mean,
    _aten.neg.default: torch.neg,
    _aten.pow.Tensor_Scalar: torch.pow,
    _aten.relu.default: partial(torch.clamp_min, min=0),
    _aten.rsqrt.default: torch.rsqrt,
    _aten.sigmoid.default: torch.sigmoid,
    _aten.sum.dim_IntList: torch.sum,
    _aten.tanh.default: torch.tanh,
    _aten.where.self: torch.where,
}
"""These and the arithmetic take arguments twice as fast as torch.ops, and write straight to `out`."""


def call_of(operation: Operation) -> Call:
    func, args, kwargs, results = operation
    if func in (_aten.clone.default, _aten._to_copy.default):
        return partial(results[0].copy_, args[0])
    if func is _aten.bmm.default:
        return products.bmm_into(args[0], args[1], results[0])
    if func in _FUNCTIONS:
        return partial(_FUNCTIONS[func], *args, **kwargs, out=results[0])
    if func in _ARITHMETIC and len(args) == 2 and getattr(args[0], "dtype", None) in _WIDE:
        return partial(_ARITHMETIC[func], args[0], _operand(*args), **kwargs, out=results[0])
    if is_in_place(func):
        return partial(func, *args, **kwargs)
    other, names = _with_out(func)
    if names and len(names) == len(results):
        return partial(other, *args, **kwargs, **dict(zip(names, results, strict=True)))
    return partial(_copy_results, partial(func, *args, **kwargs), results)


def _operand(first: Tensor, second: Any) -> Any:
    """A number as the tensor that torch would make of it at each call."""
    is_number = type(second) is float or (type(second) is int and abs(second) < 2**63)
    return torch.from_numpy(np.array(second)).to(first.dtype) if is_number else second


def _copy_results(call: Call, tensors: Sequence[Tensor]) -> None:
    for old, new in zip(tensors, tensors_in([call()]), strict=True):
        old.copy_(new)


@cache
def _with_out(func: OpOverload) -> tuple[OpOverload, list[str]]:
    """The overload that writes into given tensors, and the names of those arguments; or no names."""
    wanted = [(argument.name, argument.type) for argument in func._schema.arguments]
    for other in (getattr(func.overloadpacket, name) for name in func.overloadpacket.overloads()):
        outs = [a for a in other._schema.arguments if a.is_out]
        given = [(a.name, a.type) for a in other._schema.arguments if not a.is_out]
        if outs and given == wanted and all(str(a.type) == "Tensor" for a in outs):
            return other, [a.name for a in outs]
    return func, []
