"""Holding out part of a text whose pieces overlap."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

HELD_OUT_SHARE = 0.2
Indices = NDArray[np.intp]


def split(
    starts: Indices, ends: Indices, tokens: NDArray[Any], block: int, rng: np.random.Generator
) -> tuple[Indices, Indices]:
    """The training and the held-out pieces, of pieces [start, end) in order with `tokens` [piece, place].

    Pieces are held out in runs of `block`. A piece that shares a character with a held-out one, or repeats
    one, is in neither part. The held-out pieces come shuffled, so that the first n are a fair sample.
    """
    blocks = np.arange(len(starts)) // block
    count = blocks[-1] + 1
    held = np.isin(blocks, rng.permutation(count)[: max(round(HELD_OUT_SHARE * count), 1)])
    # Held-out pieces that begin before a piece ends, less those that end before it begins, overlap it.
    overlaps = np.searchsorted(starts[held], ends) > np.searchsorted(ends[held], starts, side="right")
    rows = np.ascontiguousarray(tokens).view(f"V{tokens[0].nbytes}").ravel()
    seen = set(rows[held].tolist())
    repeats = np.fromiter((row in seen for row in rows.tolist()), bool, len(rows))
    return np.flatnonzero(~(overlaps | repeats)), rng.permutation(np.flatnonzero(held))
