"""An error in a birth: whose fault it is, and whether the run goes on."""

import errno
import gc
import re
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from ecology import InputError
from evo.engine.births import Birth, Measurement, Outcome
from evo.errors import (
    MOUNT_FAULTS,
    DeviceSpoilt,
    OrganismFailed,
    RunFailed,
    WorkerFault,
    error_number,
    way_to_mend,
)
from evo.organisms.blame import described
from evo.storage.writer import Writer
from evo.trainers.faults import Unstackable, is_device_side_assert, is_out_of_memory, slot_at_fault

Develop = Callable[[Sequence[Birth]], list[Outcome]]

_LONGEST_ERROR = 1000
# It names no line, as where the assert shows depends on timing.
_DEVICE_SIDE_ASSERT = "a device-side assert, as from an index out of range; on a CPU the error names its line"
# torch raises these as plain RuntimeError. Those that say NOT_SUPPORTED, BAD_PARAM or ALLOC_FAILED are the
# model's own.
_GPU_FAULT = re.compile(
    r"CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR|MAPPING_ERROR|NOT_INITIALIZED)"
    r"|NCCL error|uncorrectable ECC"
)
_MACHINE_LIMITS = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.EROFS, errno.ENETUNREACH)


class Unsuitable(InputError):
    """No individual of this organism could be stored, so its run is refused."""


@contextmanager
def naming_failures(writer: Writer, births: Sequence[Birth]) -> Iterator[None]:
    """Turn an error or an exit in the block into a failure that names the births and the line, and log it."""
    try:
        yield
    except (RunFailed, Unsuitable):
        raise
    except (Exception, SystemExit) as error:
        # A GPU reports an assert at some later call, which may be for another birth of the group.
        is_spoilt = is_device_side_assert(error)
        births = [birth for birth in births if birth.slot == slot_at_fault(error) and not is_spoilt] or births
        who, code = _one_of(births), writer.run.code
        traits = ", ".join(f"{name} = {value!r}" for name, value in births[0].traits.items())
        whose = f" with {traits}" if traits and len(births) == 1 else ""
        writer.notice(
            f"{who} failed{whose}; `evoctl log` has the traceback.\n{traceback.format_exc().rstrip()}"
        )
        cause = _DEVICE_SIDE_ASSERT if is_spoilt else described(error, code)
        message = f"{who} failed: {cause}"
        if is_spoilt:
            raise DeviceSpoilt(message + way_to_mend(code), cause, tuple(b.slot for b in births)) from error
        if kind := _machines_failure(error):
            raise kind(message) from error
        if isinstance(error, Unstackable):  # A limit of stacks must never select.
            raise RunFailed(message + way_to_mend(code)) from error
        raise OrganismFailed(message + way_to_mend(code), cause) from error


def _one_of(births: Sequence[Birth]) -> str:
    if len(births) <= 2:
        return " or ".join(map(str, births))
    return f"one of a stack of {len(births)}, from {births[0]} to {births[-1]},"


def _machines_failure(error: BaseException | None) -> type[RunFailed] | None:
    """Return what to raise for an error that is not the individual's doing, and so must never select."""
    while error is not None:
        number = error_number(error)
        on_gpu = isinstance(error, torch.AcceleratorError) and not is_out_of_memory(error)
        if on_gpu or number in MOUNT_FAULTS or _GPU_FAULT.search(str(error)):
            return WorkerFault
        if number in _MACHINE_LIMITS or isinstance(error, ConnectionError):
            return RunFailed
        error = error.__cause__
    return None


def failing(develop: Develop, births: Sequence[Birth]) -> list[Outcome]:
    """An organism's error fails the run, with a message that names the ways on."""
    try:
        return develop(births)
    except DeviceSpoilt:  # The dispatcher decides what follows.
        raise
    except OrganismFailed as failure:
        way = "`resume --set development.on_error=record` gives such an individual the risk NaN"
        if births[0].role == "match":
            way = "An error in a match cannot be recorded, as it may be either side's"
        elif not births[0].is_individual:
            way = "It has the first founder's traits"
            way += ", unless base.traits gives others" if births[0].role == "base" else ""
        raise RunFailed(f"{failure}. {way}") from failure.__cause__


def recording(develop: Develop, births: Sequence[Birth]) -> list[Outcome]:
    """An organism's error is the outcome of the individual that caused it."""
    if not births[0].is_individual:
        return failing(develop, births)
    started = time.perf_counter()
    try:
        return develop(births)
    except DeviceSpoilt:
        raise
    except OrganismFailed as failure:
        cause = failure.cause
    if cause.startswith("out of memory"):
        gc.collect()  # The traceback's frames hold the tensors that the next birth needs room for.
    if len(births) > 1:  # Each is tried alone, so that no result depends on its group.
        return [outcome for birth in births for outcome in recording(develop, [birth])]
    if len(cause) > _LONGEST_ERROR:  # Its end names the line.
        cause = f"{cause[: _LONGEST_ERROR // 2]} … {cause[-_LONGEST_ERROR // 2 :]}"
    error = cause.encode(errors="backslashreplace").decode()
    return [Outcome(Measurement({}), train_seconds=time.perf_counter() - started, error=error)]


ON_ERROR = {"fail": failing, "record": recording}
