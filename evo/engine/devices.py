"""Choosing a device, and making torch compute on it the same way every time."""

import os
import random
import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ecology import InputError
from evo.config import Resources
from evo.organisms.threads import on_threads

_NO_KERNEL = r"(.+?) does not have a deterministic implementation"
_NOT_REPRODUCIBLE = (
    "{} has no deterministic kernel on this device, so a resume or a replay may not give the same bits: "
    "use another operation, or set resources.deterministic = false, which also allows faster kernels"
)


def choose_device(resources: Resources, gpu_granted: bool | None = None) -> torch.device:
    """`gpu_granted` is Ray's decision; None means that this process may take any GPU that it sees."""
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
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"a GPU was granted, but torch {torch.__version__} cannot use it ({error}): "
            'install a CUDA build, or set resources.device = "cpu"'
        ) from error
    return device


@contextmanager
def reproducible(device: torch.device, threads: int, deterministic: bool = True) -> Iterator[None]:
    """Fix what the bits of a result depend on, and leave the caller's process as it was.

    Without `deterministic`, a GPU may use its fastest kernels.
    """
    on_gpu = device.type == "cuda"
    before = random.getstate(), np.random.get_state()
    try:
        kernels = deterministic_kernels() if on_gpu and deterministic else nullcontext()
        with (
            on_threads(threads),
            torch.random.fork_rng([device] if on_gpu else [], device_type=device.type),
            kernels,
        ):
            yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """An operation that has none warns, as failing would rule out many models."""
    enabled = torch.are_deterministic_algorithms_enabled()
    if not enabled:
        torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        # Under `warn_only`, the fused attention kernels keep a backward pass that is not deterministic.
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        if not enabled:
            torch.use_deterministic_algorithms(False)


def noting_nondeterminism(found: list[str]) -> AbstractContextManager[None]:
    """Adds a message to `found` for each operation in the block that has no deterministic kernel."""
    return _noting(found) if torch.are_deterministic_algorithms_enabled() else nullcontext()


@contextmanager
def _noting(found: list[str]) -> Iterator[None]:
    with warnings.catch_warnings():
        usual = warnings.showwarning

        def show(message: Warning | str, *place: Any, **more: Any) -> None:
            if not (named := re.match(_NO_KERNEL, str(message))):
                usual(message, *place, **more)
            elif (text := _NOT_REPRODUCIBLE.format(named[1])) not in found:
                found.append(text)

        warnings.filterwarnings("always", _NO_KERNEL)
        warnings.showwarning = show
        yield
