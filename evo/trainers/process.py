"""The state of the process on which a result's bits depend: the global generators and torch's threads."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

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
    before = random.getstate(), np.random.get_state()
    try:
        with (
            on_threads(threads),
            torch.random.fork_rng([device] if device.type == "cuda" else [], device_type=device.type),
        ):
            yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])


def wait_for(device: torch.device) -> None:
    """Wait until the training stream is idle, so that a timer includes its work."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
