"""The trial of `evoctl check` that says whether a model can be stacked, and what that would gain."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from evo.organisms.blame import described
from evo.organisms.built_in import BuiltIn
from evo.organisms.interface import Organism, overrides
from evo.organisms.stacked import Stacked
from evo.population.traits import Traits
from evo.trainers import trials
from evo.trainers.faults import Unstackable
from evo.trainers.stack import purity, sizes
from evo.trainers.stack.trainer import StackTrainer
from evo.worker.instance import Instance

_MOST_BYTES = 2**24
"""In the step of a larger model, the calls that a stack saves are as nothing."""


def stacking(instance: Instance, traits: Traits, code: Path, size: int) -> str | None:
    """Return the verdict in a sentence, for a population of that size, or None if there is nothing to say."""
    organism, models = instance.organism, instance.trainer.models
    if isinstance(organism, BuiltIn) or not organism.config.most_steps:
        return None
    if overrides(organism, Organism.train):
        return "not tried, as the organism has a train() of its own"
    is_stacked = isinstance(organism, Stacked) and instance.chosen_size != 1
    model = trials.sample_life(instance.trainer.alone, traits).model
    if not is_stacked and sum(tensor.nbytes for tensor in model.parameters()) > _MOST_BYTES:
        return "not tried, as the model is too large to gain by it"

    rows = sizes.rows_of_stacks(size, (is_stacked and instance.chosen_size) or sizes.USUAL_ROWS)
    trainee: Any = _AsStacked(organism, traits)
    trainer = (
        instance.stack_trainer(rows) if isinstance(organism, Stacked) else StackTrainer(trainee, models, rows)
    )
    try:
        if instance.unstackable:
            raise instance.unstackable
        purity.check_model(trainer)
        alone = rows * trials.step_seconds(trainer.alone, traits)
        gain = alone / trials.step_seconds(trainer, traits, rows)
    except Unstackable as error:
        return f"it cannot be stacked, as {error.cause}{described(error, code).partition(str(error))[2]}"
    except Exception as error:  # It takes more memory than the config has promised.
        return f"not timed, as a longer trial fails: {described(error, code)}"
    speed = f"{gain:.1f} times as fast as one at a time"
    if is_stacked:
        return f"a stack of {rows} trains {speed}{'' if gain > 1 else ', so set stack_size = 1'}"
    if isinstance(organism, Stacked):
        return f"it can be stacked: with stack_size = {rows}, it would train {speed}"
    return f"it can be stacked: as an evo.Stacked, {rows} would train up to {speed}"


@dataclass
class _AsStacked:
    """A plain organism's loss draws its own batch, so here all rows get the same one."""

    organism: Organism
    traits: Traits

    def __getattr__(self, name: str) -> Any:
        return getattr(self.organism, name)

    def draw_batch(self, traits: Traits, rng: np.random.Generator) -> tuple[()]:
        return ()

    def batch_loss(self, model: Any, batch: object) -> torch.Tensor | None:
        return self.organism.loss(model, self.traits, np.random.default_rng(0))
