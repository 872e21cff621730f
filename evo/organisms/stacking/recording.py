"""Recording the operations that torch runs in a block, with their tensors, for a `Program` to repeat."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

_MOST_BYTES = 2**27
"""Of results, which all stay in memory. Beside so much arithmetic the Python is as nothing."""
# What follows one of these may depend on values, or an earlier operation's tensor changes its shape.
_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}

_aten = torch.ops.aten


class Operation(NamedTuple):
    func: OpOverload
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: list[Tensor]

    @property
    def given(self) -> list[Tensor]:
        return tensors_in((*self.args, *self.kwargs.values()))


class Recording(TorchDispatchMode):
    """As a context manager it records."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[Operation] = []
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

    def give_up(self, obstacle: str) -> None:
        self.obstacle, self.operations, self.written = self.obstacle or obstacle, [], []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if not isinstance(func, OpOverload):
            self.give_up(f"it runs {func}")
        elif not (self.obstacle or _only_views(func)):
            self._note(func, args, kwargs, result)
        return result

    def _note(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        tensors = tensors_in([result])
        if not (_is_repeatable(func, args) and all(t.layout == torch.strided for t in tensors)):
            self.give_up(f"it runs {func.overloadpacket}")
        elif func is _aten.lift_fresh.default and not result.untyped_storage().resizable():
            self.give_up("it makes a tensor from a NumPy array")
        elif func is _aten.lift_fresh.default:  # From torch.tensor(), and perhaps changed in place later.
            self.operations.append(Operation(_aten.clone.default, [result.clone()], {}, tensors))
        else:
            self.operations.append(Operation(func, args, kwargs, tensors))
            for index, name in _written(func):
                self.written += tensors_in([args[index] if index < len(args) else kwargs.get(name)])
            self._bytes += 0 if is_in_place(func) else sum(tensor.nbytes for tensor in tensors)
            if self._bytes > _MOST_BYTES:
                self.give_up(f"its tensors take more than {_MOST_BYTES >> 20} MiB")


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Among an operation's arguments or results."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += tensors_in(value)
    return found


def _is_repeatable(func: OpOverload, args: Sequence[Any]) -> bool:
    if func is _aten.index.Tensor:  # Only a mask makes its shape depend on values.
        return all(index.dtype in (torch.int64, torch.int32) for index in tensors_in(args[1]))
    return _UNREPEATABLE.isdisjoint(func.tags)


@cache
def _only_views(func: OpOverload) -> bool:
    """A composite one, such as `reshape`, may copy. Those come here whole only in inference mode."""
    is_composite = func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    is_view = func.is_view and not is_composite and func is not _aten.lift_fresh.default
    return is_view or func is _aten._unsafe_view.default


@cache
def is_in_place(func: OpOverload) -> bool:
    """Whether its results are arguments that it has changed."""
    return all(result.alias_info and result.alias_info.is_write for result in func._schema.returns)


@cache
def _written(func: OpOverload) -> list[tuple[int, str]]:
    """The places and names of the arguments that it changes. BatchNorm does not declare its own."""
    return [
        (index, own.name)
        for index, own in enumerate(func._schema.arguments)
        if own.is_write or own.name in ("running_mean", "running_var")
    ]
