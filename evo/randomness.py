"""Random streams that are a pure function of what they are for, so that no state needs storing."""

import hashlib

import numpy as np


def stream(seed: int, purpose: str, generation: int = 0, slot: int = 0) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(_key(seed, purpose, generation, slot)))


def seed_of(seed: int, purpose: str, generation: int = 0, slot: int = 0) -> int:
    """Return a seed for one of torch's generators, in a tenth of the time that a stream takes to start."""
    return _key(seed, purpose, generation, slot) % 2**63


def _key(seed: int, purpose: str, generation: int, slot: int) -> int:
    return int.from_bytes(
        hashlib.sha256(f"{seed}/{generation}/{slot}/{purpose}".encode()).digest()[:16], "little"
    )
