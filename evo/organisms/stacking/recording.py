"""Recording the operations that torch runs in a block, to run them again without the Python around them.

A repeat works in the very tensors of the recording, as a CUDA graph does. So views need not be made again,
and the block's inputs and results stay where they were.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

_MOST_BYTES = 2**27
"""Of results, which all stay in memory. Beside so much arithmetic the Python is as nothing."""
# What follows one of these may depend on values, or an earlier operation's tensor changes its shape.
_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}

_aten = torch.ops.aten


class Recording(TorchDispatchMode):
    """As a context manager it records."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._calls: list[Callable[[], object]] = []
        self._bytes = 0
        self.written: list[Tensor] = []
        """The tensors that it changes in place."""
        self.obstacle: str | None = None
        """Why it cannot be repeated."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or torch imports its compiler, which takes seconds.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # `torch.cond` compiles.

    def repeat(self) -> None:
        with torch.inference_mode():
            for call in self._calls:
                call()

    def give_up(self, obstacle: str) -> None:
        self.obstacle, self._calls, self.written = self.obstacle or obstacle, [], []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if not isinstance(func, OpOverload):
            self.give_up(f"it runs {func}")
        elif not (self.obstacle or _only_views(func)):
            self._note(func, args, kwargs, result)
        return result

    def _note(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        tensors = _tensors(result)
        if not (_is_repeatable(func, args) and all(t.layout == torch.strided for t in tensors)):
            self.give_up(f"it runs {func.overloadpacket}")
        elif func is _aten.lift_fresh.default and not result.untyped_storage().resizable():
            self.give_up("it makes a tensor from a NumPy array")
        elif func is _aten.lift_fresh.default:  # From torch.tensor(), and perhaps changed in place later.
            self._calls.append(partial(result.copy_, result.clone()))
        elif _writes(func):
            self._calls.append(partial(func, *args, **kwargs))
            self.written += tensors or _tensors(args[0] if func._schema.is_mutable else ())
        else:
            other, names = _with_out(func)
            self._calls.append(
                partial(other, *args, **kwargs, **dict(zip(names, tensors, strict=True)))
                if names and len(names) == len(tensors)
                else partial(_copy_results, partial(func, *args, **kwargs), tensors)
            )
            self._bytes += sum(tensor.nbytes for tensor in tensors)
            if self._bytes > _MOST_BYTES:
                self.give_up(f"its tensors take more than {_MOST_BYTES >> 20} MiB")


def _tensors(result: Any) -> list[Tensor]:
    return [
        part
        for part in (result if isinstance(result, tuple | list) else [result])
        if isinstance(part, Tensor)
    ]


def _copy_results(call: Callable[[], object], tensors: Sequence[Tensor]) -> None:
    for old, new in zip(tensors, _tensors(call()), strict=True):
        old.copy_(new)


def _is_repeatable(func: OpOverload, args: Sequence[Any]) -> bool:
    if func is _aten.index.Tensor:  # Only a mask makes its shape depend on values.
        return all(index.dtype in (torch.int64, torch.int32) for index in _tensors(args[1]))
    return _UNREPEATABLE.isdisjoint(func.tags)


@cache
def _only_views(func: OpOverload) -> bool:
    """A composite one, such as `reshape`, may copy. Those come here whole only in inference mode."""
    is_composite = func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    is_view = func.is_view and not is_composite and func is not _aten.lift_fresh.default
    return is_view or func is _aten._unsafe_view.default


@cache
def _writes(func: OpOverload) -> bool:
    """Whether its results are arguments that it has changed."""
    return all(result.alias_info and result.alias_info.is_write for result in func._schema.returns)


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
