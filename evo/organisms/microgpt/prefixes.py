"""Sequences as the distinct prefixes that they hold. A causal model computes each of those once."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evo.organisms.microgpt.kernel import Sequences
from evo.organisms.microgpt.model import CONTEXT, PADDING

_LANES = 8


@dataclass(frozen=True)
class Prefixes:
    """Of a batch of sequences, whose places are padded to whole vectors."""

    rows: NDArray[np.intp]
    """Which sequences the batch has."""
    ends: Tensor
    """[prefix]: its last token and that token's place, as token * CONTEXT + place."""
    at: Tensor
    """[sequence, place]: the prefix that ends there. On padding it is any."""
    cells: Tensor
    """[prefix]: where `at`, flattened, first has it."""
    following: Tensor
    """[sequence, place]: the next token, or PADDING."""


def batches_of(sequences: Sequences, most: int) -> list[Prefixes]:
    """Those with a common start stay together, unless their padded lengths differ."""
    spans = -(-(sequences[:, 1:] != PADDING).sum(1) // _LANES) * _LANES
    order, batches = np.lexsort(sequences.T[::-1]), []
    for span in np.unique(spans[spans > 0]):
        alike = order[spans[order] == span]
        batches += [
            _prefixes(sequences, rows, span) for rows in np.array_split(alike, -(-len(alike) // most))
        ]
    return batches


def _prefixes(sequences: Sequences, rows: NDArray[np.intp], places: int) -> Prefixes:
    tokens = np.full((len(rows), places + 1), PADDING)
    tokens[:, : sequences.shape[1]] = sequences[rows, : places + 1]
    given, following = tokens[:, :-1], tokens[:, 1:]
    is_new = following != PADDING
    is_new[1:] &= np.logical_or.accumulate((given[1:] != given[:-1]) | ~is_new[:-1], axis=1)
    at = np.maximum.accumulate(np.where(is_new, is_new.cumsum().reshape(is_new.shape) - 1, 0))
    ends = (given * CONTEXT + np.arange(places))[is_new]
    return Prefixes(rows, *map(torch.tensor, (ends, at, np.flatnonzero(is_new), following)))
