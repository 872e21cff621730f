"""Telling errors in training apart: which life caused one, and whether it came from the device."""

import re
from typing import ClassVar

import torch

NO_DETERMINISTIC_KERNEL = r"(.+?) does not have a deterministic implementation"
"""How torch begins its error or its warning."""
_SLOT = "evo_slot"


class Unstackable(Exception):
    """A stack cannot do what the plain loop does. The cause is a clause that follows "as"."""

    def __init__(self, cause: str, remedy: str = "With stack_size = 1 each trains alone") -> None:
        super().__init__(cause)
        self.cause, self.remedy = cause, remedy

    def __str__(self) -> str:
        return f"the model cannot be stacked, as {self.cause}. {self.remedy}"


class OnBehalfOf:
    """Marks the block, and an error in it, as that of one life in a group."""

    slot: ClassVar[int | None] = None
    """That of the innermost block."""

    def __init__(self, slot: int) -> None:
        self._slot = slot

    def __enter__(self) -> None:
        self._outer, OnBehalfOf.slot = OnBehalfOf.slot, self._slot

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        OnBehalfOf.slot = self._outer
        if error is not None:
            vars(error)[_SLOT] = self._slot


def slot_at_fault(error: BaseException) -> int | None:
    return vars(error).get(_SLOT)


def is_out_of_memory(error: BaseException) -> bool:
    # The words are torch's for it on a CPU.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def is_device_side_assert(error: BaseException) -> bool:
    """A kernel has checked its arguments, as for an index out of range. The process cannot use CUDA again.

    The next call to fail may be one of cuBLAS or cuDNN, whose errors do not say so. So the device is asked.
    """
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as standing:
        error = standing
    return isinstance(error, RuntimeError) and "device-side assert" in str(error)


def is_fault_of_the_device(error: BaseException) -> bool:
    """Return whether the worker has to see this error, so that no trial may pass over it."""
    is_nondeterministic = re.search(NO_DETERMINISTIC_KERNEL, str(error)) is not None
    return isinstance(error, torch.AcceleratorError) or is_device_side_assert(error) or is_nondeterministic
