"""What computes microgpt: native.py or torch_kernel.py, which agree up to rounding."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evo.config import Optimizer
from evo.organisms.microgpt.model import MicroGPT
from evo.trainers.optimizers import MOMENTS
from evo.trainers.trainer import Life

Sequences = NDArray[np.int8]
"""[sequence, position], padded at the end."""
Draw = Callable[[Life, int], Sequences]
"""A life's next n training sequences."""
Batches = Iterator[tuple[Sequences, NDArray[np.float64]]]
"""Sequences, and the rate for each."""
_BATCH_STEPS = 1024


class Kernel(Protocol):
    def train(self, lives: Sequence[Life], adam: Optimizer, draw: Draw) -> None:
        """Take AdamW's steps, on one sequence each. No result depends on the other lives.

        A life's optimiser state has "step", and for each of `MOMENTS` those of all weights in one row.
        """

    def losses(self, model: MicroGPT, sequences: Sequences) -> NDArray[np.float64]:
        """The loss [sequence, position - 1] of each token after the first; 0 on padding.

        Groups of sequences may come at once, along a further first axis.
        """

    def predictions(self, model: MicroGPT, sequences: Sequences) -> NDArray[np.float32]:
        """The probabilities [sequence, position - 1, token] behind `losses`; undefined on padding."""


def batches(life: Life, draw: Draw) -> Batches:
    """A life's sequences and rates, some steps at a time, so that memory does not grow with the steps."""
    for first in range(0, len(life.learning_rates), _BATCH_STEPS):
        rates = life.learning_rates[first : first + _BATCH_STEPS]
        yield draw(life, len(rates)), rates


def by_parameter(state: dict[str, Tensor], model: MicroGPT) -> dict[str, Tensor]:
    """A kernel's optimiser state, named so that the engine can fit it to another shape."""
    found, parameters = {}, dict(model.named_parameters())
    for moment in MOMENTS if state else ():
        parts = state[moment].split([parameter.numel() for parameter in parameters.values()])
        for (name, parameter), part in zip(parameters.items(), parts, strict=True):
            found[f"AdamW/{name}/{moment}"] = part.view_as(parameter)
    return found | {key: value for key, value in state.items() if key not in MOMENTS}


def in_rows(state: dict[str, Tensor], model: MicroGPT) -> dict[str, Tensor]:
    """The inverse of `by_parameter`. A new parameter's moments are 0."""
    found = {key: value for key, value in state.items() if "/" not in key}
    for moment in MOMENTS if state else ():
        parts = (
            state.get(f"AdamW/{name}/{moment}", torch.zeros(p.shape)) for name, p in model.named_parameters()
        )
        found[moment] = torch.cat([part.flatten() for part in parts])
    return found
