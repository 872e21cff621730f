"""What computes microgpt: native.py or torch_kernel.py, which agree up to rounding."""

from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evo.organisms.microgpt.model import MicroGPT
from evo.storage import migrate
from evo.storage.model_state import Tensors
from evo.trainers.optimizers import MOMENTS, packed_states, saved_states
from evo.trainers.trainer import Life

Sequences = NDArray[np.int8]
"""[sequence, position], padded at the end."""
Draw = Callable[[Life, int], Sequences]
"""A life's next n training sequences."""
Batches = Iterator[tuple[Sequences, NDArray[np.float64]]]
"""Sequences, and the rate for each."""
_BATCH_STEPS = 1024


class Kernel(Protocol):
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


def by_parameter(state: Tensors, model: MicroGPT) -> dict[str, Tensor]:
    """Return the C kernel's optimiser state as torch's AdamW has it."""
    parameters = dict(model.named_parameters()) if state else {}
    states = {name: {"step": state["step"].float()} for name in parameters}
    for moment in MOMENTS if state else ():
        parts = state[moment].split([parameter.numel() for parameter in parameters.values()])
        for (name, parameter), part in zip(parameters.items(), parts, strict=True):
            states[name][moment] = part.view(parameter.shape)
    return packed_states("AdamW", states)


def in_rows(state: Tensors, model: MicroGPT) -> dict[str, Tensor]:
    """Return an optimiser's state as the C kernel has it: "step", and each moment of all weights in one row.

    A new parameter's moments are 0.
    """
    if not state or MOMENTS[0] in state:
        return dict(state)
    parameters = dict(model.named_parameters())
    states = saved_states(migrate.named_moments(state, packed_states), "AdamW", parameters)
    rows = {"step": next(iter(states.values()))["step"].cpu()}
    for moment in MOMENTS:
        parts = (
            states[name][moment] if name in states else torch.zeros_like(p) for name, p in parameters.items()
        )
        rows[moment] = torch.cat([part.flatten() for part in parts]).cpu()
    return rows
