"""The trial of `evoctl check` that says whether a model can be stacked, and what that would gain."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from evo.organisms.blame import described
from evo.organisms.interface import Life, Organism
from evo.organisms.loading import BUILT_IN
from evo.organisms.stacking.organism import Stacked, rows_of_stacks
from evo.organisms.stacking.refusal import Unstackable, blaming_the_stack
from evo.organisms.stacking.repeating import Repeater, Trust, pays
from evo.organisms.stacking.stack import Stack
from evo.organisms.stacking.updates import FusedAdamW

_MOST_BYTES = 2**24
"""Of a model. In a larger one's step, the calls that a stack saves are as nothing."""
_ROUNDS = 3


def stacking(organism: Organism, new_life: Callable[[int], Life], code: Path, size: int) -> str | None:
    """In a sentence, for a population of that size, or None. `new_life` gives one for a slot."""
    first = new_life(0)
    if organism.config.organism in BUILT_IN or not len(first.learning_rates):
        return None
    if type(organism).train not in (Organism.train, Stacked.train):
        return "not tried, as the organism has a train() of its own"
    if organism._evo_is_shaped:
        return "it cannot be stacked, as build() takes the traits"
    is_stacked = organism._evo_stack_rows > 0
    if not is_stacked and sum(tensor.nbytes for tensor in first.model.parameters()) > _MOST_BYTES:
        return "not tried, as the model is too large to gain by it"
    rows = rows_of_stacks(size, organism.stack_size if is_stacked else Stacked.stack_size)
    lives, obstacles = [new_life(slot) for slot in range(rows)], list[str | None]()
    try:
        alone = rows * _least_seconds(partial(Organism.train, organism, [first]), organism.device)
        gain = alone / _least_seconds(
            lambda: obstacles.append(_train_stack(organism, lives)), organism.device
        )
    except Unstackable as error:
        where = described(error, code).partition(str(error))[2]
        return f"it cannot be stacked, as {error.cause}{where}"
    except Exception as error:  # It takes more steps and more memory than the config has promised.
        return f"not timed, as a longer trial fails: {described(error, code)}"
    speed = f"{gain:.1f} times as fast as one at a time"
    if is_stacked:
        advice = "" if gain > 1 else ", so set stack_size = 1"
        unrecorded = f"; a recording of its step is of no use, as {obstacles[-1]}" if obstacles[-1] else ""
        return f"a stack of {rows} trains {speed}{advice}{unrecorded}"
    if isinstance(organism, Stacked):
        return f"it can be stacked: with stack_size = {rows}, it would train {speed}"
    return f"it can be stacked: as an evo.Stacked, {rows} would train up to {speed}"


def _train_stack(organism: Organism, lives: list[Life]) -> str | None:
    """A plain organism's loss draws its own batch, so here all rows get the same one, as all repeats do."""
    if isinstance(organism, Stacked):
        return organism._evo_train_stack(dict(enumerate(lives)), len(lives))
    stack, first = Stack({row: life.model for row, life in enumerate(lives)}, len(lives)), lives[0]
    updates = FusedAdamW(stack, dict(enumerate(lives)), organism.config.optimizer)

    def loss(model: torch.nn.Module, _: object) -> torch.Tensor:
        return organism.loss(model, first.traits, first.rng)

    steps = len(first.learning_rates)
    repeater = Repeater(stack, loss, steps, organism, Trust(steps))
    gradients = repeater.gradients if pays(organism.device, steps) else partial(stack.gradients, loss)
    with blaming_the_stack(lambda: None):
        for step in range(steps):
            updates.step(step, gradients(()))
    return None


def _least_seconds(job: Callable[[], None], device: torch.device) -> float:
    taken = []
    for _ in range(_ROUNDS):
        started = time.perf_counter()
        job()
        if device.type == "cuda":
            torch.cuda.synchronize()
        taken.append(time.perf_counter() - started)
    return min(taken)
