"""A stack's gradients, step after step: from a recording of the loss, while that does the same each time."""

import pickle
import random
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from evo.organisms.changes import Marks, is_same, marks_of
from evo.organisms.stacking.recording import Recording
from evo.organisms.stacking.stack import Function, Gradients, Stack

_LEAST_STEPS = 5
"""Recording a step costs what three repeats save."""
_TRIES = 2
"""Recordings in a row that may be of no use. The first step often fills a cache."""


@dataclass
class Trust:
    """Whether a repeat has given the gradients of the loss itself. A worker tries that once."""

    is_faithful: bool | None = None


def pays(device: torch.device, steps: int) -> bool:
    """A recording does not see a kernel that is launched past torch, as on a GPU some are."""
    return device.type == "cpu" and steps >= _LEAST_STEPS


class Repeater:
    def __init__(self, stack: Stack, loss: Function, organism: object, trust: Trust) -> None:
        self._stack, self._loss, self._trust = stack, loss, trust
        self._watched = [organism, *stack.model.modules()]
        self._recording, self._tries = Recording(), 0
        self._recording.give_up("nothing is recorded")
        self._before: Marks = []
        self._gradients: Gradients = ()

    @property
    def obstacle(self) -> str | None:
        """Why the latest step was not a repeat."""
        return self._recording.obstacle

    def gradients(self, batch: Any) -> Gradients:
        """Each step's batch comes in the same tensors, and its gradients may."""
        if not self.obstacle and not is_same(self._before, self._marks()):
            self._recording.give_up("an attribute or a buffer is set anew")
        if self.obstacle and self._tries >= _TRIES:
            return self._stack.gradients(self._loss, batch)
        if self.obstacle:
            self._record(batch)
        elif self._trust.is_faithful:
            self._recording.repeat()
            self._tries = 0
        else:
            self._check(batch)
        return self._gradients

    def _record(self, batch: Any) -> None:
        self._before, generators = self._marks(), _generators()
        with Recording() as self._recording:
            self._gradients = self._stack.gradients(self._loss, batch)
        self._tries += 1
        if _generators() != generators:
            self._recording.give_up("it draws from Python's or NumPy's generator")

    def _check(self, batch: Any) -> None:
        """Takes the step both ways. That shows a global counter, or arithmetic outside torch."""
        repeated = self._on_trial(batch) if self._trust.is_faithful is None else None
        self._record(batch)
        self._trust.is_faithful = repeated == _bits(self._gradients)
        if self._trust.is_faithful:
            self._tries = 0
        else:
            self._recording.give_up("a repeat gave other gradients")

    def _on_trial(self, batch: Any) -> list[bytes | None] | None:
        """A repeat's gradients, with all else left as it was. An error of the user's comes again."""
        changed = [*pytree.tree_leaves(batch), *self._stack.untrained]
        saved, found = [tensor.clone() for tensor in changed], None
        with torch.random.fork_rng([]), suppress(RuntimeError, IndexError):
            self._recording.repeat()
            found = _bits(self._gradients)
        for tensor, values in zip(changed, saved, strict=True):
            tensor.copy_(values)
        return found

    def _marks(self) -> Marks:
        found = [mark for owner in self._watched for mark in marks_of(owner, depth=2)]
        return found + [(tensor, None) for tensor in self._stack.untrained]


def _generators() -> tuple[object, bytes]:
    return random.getstate(), pickle.dumps(np.random.get_state())


def _bits(gradients: Gradients) -> list[bytes | None]:
    return [None if g is None else g.flatten().clone().view(torch.uint8).numpy().tobytes() for g in gradients]
