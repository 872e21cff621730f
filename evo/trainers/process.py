"""The state of the process on which a result's bits depend: the global generators and torch's threads."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import torch


def seed_from(rng: np.random.Generator) -> int:
    return int(rng.integers(2**63))


def seed_globals(rng: np.random.Generator, device: torch.device) -> None:
    """Seed the generators that initialisers, dropout and users' own code draw from."""
    seed_globals_with(seed_from(rng), device)


def seed_globals_with(seed: int, device: torch.device) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


@contextmanager
def on_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def reproducible(device: torch.device, threads: int) -> Iterator[None]:
    """Compute on this many threads, and give the caller its generators back as they were."""
    with on_threads(threads), ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if device.type == "cuda":
            undo.callback(_restore_cuda_generator, torch.cuda.get_rng_state(device), device)
        yield


def _restore_cuda_generator(state: torch.Tensor, device: torch.device) -> None:
    """After a device-side assert this fails too, and must not replace the error that names the individual."""
    with suppress(torch.AcceleratorError):
        torch.cuda.set_rng_state(state, device)


def wait_for(device: torch.device) -> None:
    """Wait until the training stream is idle, so that a timer includes its work."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
