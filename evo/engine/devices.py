"""Choosing a device, and making torch compute on it the same way every time."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ecology import InputError
from evo.config import Resources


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
def reproducible(device: torch.device, threads: int) -> Iterator[None]:
    """Fix what the bits of a result depend on, and leave the caller's process as it was."""
    on_gpu = device.type == "cuda"
    before = torch.get_num_threads(), random.getstate(), np.random.get_state()
    deterministic = torch.are_deterministic_algorithms_enabled()
    torch.set_num_threads(threads)
    if on_gpu and not deterministic:
        # An operation with no deterministic form warns, as failing would rule out many models.
        torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        # Under `warn_only`, the fused attention kernels keep a backward pass that is not deterministic.
        attention = sdpa_kernel(SDPBackend.MATH) if on_gpu else nullcontext()
        with torch.random.fork_rng([device] if on_gpu else [], device_type=device.type), attention:
            yield
    finally:
        torch.set_num_threads(before[0])
        random.setstate(before[1])
        np.random.set_state(before[2])
        if on_gpu and not deterministic:
            torch.use_deterministic_algorithms(False)


def seed_globals(rng: np.random.Generator, device: torch.device) -> None:
    """Seed the generators that initialisers, dropout and users' own code draw from."""
    seed = int(rng.integers(2**63))
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
