"""A stack's gradients, step after step: from a recording of the loss, while that does the same each time."""

import pickle
import random
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from evo.organisms.changes import Marks, is_same, marks_of
from evo.organisms.stacking.program import Program
from evo.organisms.stacking.recording import Recording
from evo.organisms.stacking.stack import Function, Gradients, Stack, with_one_nan
from evo.storage.weights import bits_of

_LEAST_STEPS = 5
"""Recording a step costs what three repeats save."""
_TRIES = 2
"""Recordings in a row that may be of no use. The first step often fills a cache."""


@dataclass
class Trust:
    """What a worker has found by taking each step of a birth both ways."""

    steps: int = 0
    """Of the longest birth that it has compared."""
    is_broken: bool = False


def pays(device: torch.device, steps: int) -> bool:
    """A recording does not see a kernel that is launched past torch, as on a GPU some are."""
    return device.type == "cpu" and steps >= _LEAST_STEPS


class Repeater:
    """For one birth of so many steps."""

    def __init__(self, stack: Stack, loss: Function, steps: int, organism: object, trust: Trust) -> None:
        self._stack, self._loss, self._trust = stack, loss, trust
        self._steps, self._taken, self._device = steps, 0, stack.weights.device
        self._watched = [organism, *stack.model.modules()]
        self._recording, self._tries = Recording(), 0
        self._recording.give_up("nothing is recorded")
        self._before: Marks = []
        self._inputs: list[Tensor] = []
        self._gradients: Gradients = ()
        self._program: Program | None = None

    @property
    def obstacle(self) -> str | None:
        """Why the next step cannot be a repeat."""
        return self._recording.obstacle

    def gradients(self, batch: Any) -> Gradients:
        """The batch is left as it is. Each step's gradients may come in the same tensors."""
        if not self.obstacle and not is_same(self._before, self._marks()):
            self._recording.give_up("an attribute or a buffer is set anew")
        if self.obstacle:
            found = self._recorded(batch) if self._tries < _TRIES else self.called(batch)
        elif self._trust.is_broken or self._trust.steps < self._steps:
            found = self._compared(batch)
        else:
            found, self._tries = self._repeated(batch), 0
        self._taken += 1
        if self._taken == self._steps and not self.obstacle:
            self._trust.steps = max(self._trust.steps, self._steps)
        return found

    def called(self, batch: Any) -> Gradients:
        """Without a recording."""
        return self._stack.gradients(self._loss, self._copied(batch))

    def _copied(self, batch: Any) -> Any:
        """The loss may change its batch, or keep it."""
        return pytree.tree_map(lambda part: part.to(self._device, copy=True), batch)

    def _repeated(self, batch: Any) -> Gradients:
        self._program = self._program or Program(self._recording, self._gradients)
        for recorded, part in zip(self._inputs, pytree.tree_leaves(batch), strict=True):
            recorded.copy_(part)
        return self._program.run()

    def _recorded(self, batch: Any) -> Gradients:
        self._before, generators, batch = self._marks(), _generators(), self._copied(batch)
        self._inputs, self._program = pytree.tree_leaves(batch), None
        with Recording() as self._recording:
            self._gradients = self._stack.gradients(self._loss, batch)
        self._tries += 1
        if _generators() != generators:
            self._recording.give_up("it draws from Python's or NumPy's generator")
        return self._gradients

    def _compared(self, batch: Any) -> Gradients:
        """A call's gradients. A repeat's differ after a hidden counter, or arithmetic outside torch."""
        repeated = None if self._trust.is_broken else self._on_trial(batch)
        found, self._tries = self.called(batch), 0
        if repeated != _bits(found):
            self._trust.is_broken, self._tries = True, _TRIES
            self._recording.give_up("a repeat gave other gradients")
        return found

    @torch.inference_mode()
    def _on_trial(self, batch: Any) -> list[bytes | None] | None:
        """A repeat's gradients, with all else left as it was. An error of the user's comes again."""
        changed = [*self._recording.written, *self._stack.untrained]
        saved, found = [tensor.clone() for tensor in changed], None
        with torch.random.fork_rng([]), suppress(RuntimeError, IndexError):
            found = _bits(self._repeated(batch))
        for tensor, values in zip(changed, saved, strict=True):
            tensor.copy_(values)
        return found

    def _marks(self) -> Marks:
        found = [mark for owner in self._watched for mark in marks_of(owner, depth=2)]
        stack = self._stack
        differing = (tensor for tensor, _ in stack.differences.tensors.values())
        found += [(tensor, None) for tensor in (*stack.untrained, *differing)]
        return [*found, (stack, stack.assignments.count)]


def _generators() -> tuple[object, bytes]:
    return random.getstate(), pickle.dumps(np.random.get_state())


def _bits(gradients: Gradients) -> list[bytes | None]:
    return [None if g is None else bits_of(with_one_nan(g)) for g in gradients]
