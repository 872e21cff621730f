"""When glibc gives a worker's freed memory back to the system. Other allocators are left as they are."""

import ctypes

import numpy as np


def keep_freed_memory() -> None:
    """Up to 62 MiB, as fetching a step's tensors anew from the system can take as long as computing them.

    glibc keeps twice the largest block under 32 MiB that it has freed, unless its thresholds have been set.
    """
    np.empty(31 << 20, np.uint8)


def return_freed_memory() -> None:
    """glibc keeps the last birth's gradients and moments, as checkpoints lie between them in its heap.

    The next birth fits those holes only in part, so that a worker would creep up by about a model's size.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
