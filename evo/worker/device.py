"""The worker's device: choosing it, its deterministic mode, and moving checkpoints on and off it."""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
import torch.utils.deterministic
from torch.nn.attention import SDPBackend, sdpa_kernel

from ecology import InputError
from evo.config import Resources
from evo.storage.stacks import Stack
from evo.storage.weights import Checkpoint
from evo.trainers.faults import NO_DETERMINISTIC_KERNEL, is_device_side_assert

Result = TypeVar("Result")
State = Checkpoint | Stack
AnyState = TypeVar("AnyState", bound=State)

_NOT_REPRODUCIBLE = (
    "{} has no deterministic kernel on this device, so a resume or a replay may not give the same bits, and "
    "attention takes its slow kernel: use another operation, or set resources.deterministic = false"
)


def choose_device(resources: Resources, gpu_granted: bool | None = None) -> torch.device:
    """`gpu_granted` is Ray's decision. With None, this process may take any GPU that it sees."""
    if resources.device == "cpu":
        return torch.device("cpu")
    if gpu_granted is None:
        gpu_granted = resources.gpus_per_worker > 0 and torch.cuda.is_available()
    if not gpu_granted:
        if resources.device == "cuda":
            raise InputError('resources.device is "cuda", but there is no GPU for this worker')
        return torch.device("cpu")
    # cuBLAS reads this when it starts, and is not deterministic without it.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    device = torch.device("cuda", 0)  # Ray shows a worker only the GPU that it was granted.
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError) as error:
        if is_device_side_assert(error):
            raise InputError(
                "an earlier device-side assert has left this process unable to use its GPU: "
                "start a new process, or restart the notebook's kernel"
            ) from error
        raise InputError(
            f"a GPU was granted, but torch {torch.__version__} cannot use it ({error}): "
            'install a CUDA build, or set resources.device = "cpu"'
        ) from error
    return device


def needs_deterministic_mode(device: torch.device, resources: Resources, is_compiled: bool = False) -> bool:
    """A CPU's kernels are deterministic, except that compiled code on several threads adds atomically."""
    return resources.deterministic and (device.type == "cuda" or (is_compiled and resources.threads > 1))


class DeterministicMode:
    """Runs jobs in torch's strict mode, or in its lenient mode if they have no deterministic kernel.

    Strict mode costs little, as attention stays fused. A job's final mode depends on that job alone.
    """

    def __init__(self) -> None:
        self._try_lenient_first = False

    def run(self, job: Callable[[], Result], *, is_needed: bool) -> tuple[Result, list[str]]:
        """Return the job's result and the warnings for the user. The job may be called more than once."""
        if not is_needed:
            return job(), []
        if self._try_lenient_first:
            with _lenient() as operations:
                result = job()
            if operations:
                return result, [_NOT_REPRODUCIBLE.format(name) for name in sorted(operations)]
            self._try_lenient_first = False
        try:
            with _deterministic_algorithms(warn_only=False):
                return job(), []
        except RuntimeError as error:
            named = re.search(NO_DETERMINISTIC_KERNEL, str(error))
            if not named:
                raise
        with _lenient() as operations:
            result = job()
        self._try_lenient_first = bool(operations)
        return result, [_NOT_REPRODUCIBLE.format(name) for name in sorted(operations or {named[1]})]


@contextmanager
def _deterministic_algorithms(*, warn_only: bool) -> Iterator[None]:
    """torch would also fill all fresh memory with NaN, which costs a kernel for each tensor."""
    settings: Any = torch.utils.deterministic
    was_on, was_lenient = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    was_filling, settings.fill_uninitialized_memory = settings.fill_uninitialized_memory, False
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=was_lenient)
        settings.fill_uninitialized_memory = was_filling


@contextmanager
def _lenient() -> Iterator[set[str]]:
    """Collect the names of the operations in the block that have no deterministic kernel."""
    operations: set[str] = set()
    show_usually = warnings.showwarning

    def show(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if named := re.match(NO_DETERMINISTIC_KERNEL, str(message)):
            operations.add(named[1])
        else:
            show_usually(message, *args, **kwargs)

    # Under `warn_only`, the fused attention kernels keep a backward pass that is not deterministic.
    with _deterministic_algorithms(warn_only=True), sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
        warnings.filterwarnings("always", NO_DETERMINISTIC_KERNEL)
        warnings.showwarning = show
        yield operations


def room_for_checkpoints(device: torch.device, share: float) -> float:
    """Return the bytes that checkpoints may take on a GPU, of which this worker has `share`.

    It is half of what the births so far have left. A CPU has none, as its checkpoints are on the host.
    """
    if device.type != "cuda":
        return 0
    free, total = torch.cuda.mem_get_info(device)
    return max(min(free, share * total - torch.cuda.max_memory_reserved(device)) / 2, 0)


def fitting_rows(job: Callable[[], object], rows: int, device: torch.device, share: float) -> int:
    """Return how many rows a stack can have on a GPU, from a job that uses this many.

    They get half of this worker's `share`, as what the job needs but once is counted for each of its rows.
    """
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    job()
    each = max(torch.cuda.max_memory_allocated(device) - before, 1) / rows
    return max(int((share * torch.cuda.mem_get_info(device)[1] - before) / 2 / each), 1)


def cloned(checkpoint: Checkpoint) -> Checkpoint:
    """Return a copy in contiguous memory of its own. Each tensor stays on its device."""
    return checkpoint.map(lambda tensor: tensor.new_empty(tensor.shape).copy_(tensor.detach()))


def on_host(checkpoint: AnyState) -> AnyState:
    """Return the checkpoint itself if it is on the host, and else a copy in pinned memory.

    torch keeps pinned buffers and hands them out again. The copy has its own stream, so training goes on.
    It blocks, as the buffer of a copy that does not cannot be freed after a device-side assert.
    """
    device = checkpoint.accelerator
    if device is None:
        return checkpoint
    stream = torch.cuda.Stream(device, priority=-1)  # CUDA graphs are captured on streams of priority 0.
    stream.wait_stream(torch.cuda.default_stream(device))
    with torch.cuda.stream(stream):
        return cast(AnyState, checkpoint.map(lambda tensor: _pinned_like(tensor).copy_(tensor.detach())))


def on_device(checkpoint: AnyState, device: torch.device) -> AnyState:
    """Return a copy on the device. Counts and other small state stay on the host, where they are read."""

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(checkpoint, Checkpoint) and not (tensor.is_floating_point() and tensor.ndim):
            return tensor.clone()
        return _pinned_like(tensor).copy_(tensor).to(device, non_blocking=True)

    return cast(AnyState, checkpoint.map(moved))


def _pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=torch.cuda.is_available())
