"""Random streams that are a pure function of what they are for, so that no state needs storing."""

import hashlib

import numpy as np


def stream(seed: int, purpose: str, generation: int = 0, slot: int = 0) -> np.random.Generator:
    key = hashlib.sha256(f"{seed}/{generation}/{slot}/{purpose}".encode()).digest()
    return np.random.Generator(np.random.PCG64(int.from_bytes(key[:16], "little")))
