"""Seeding the generators that initialisers, dropout and users' own code draw from."""

import random

import numpy as np
import torch


def seed_globals(rng: np.random.Generator, device: torch.device) -> None:
    seed_globals_with(int(rng.integers(2**63)), device)


def seed_globals_with(seed: int, device: torch.device) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
