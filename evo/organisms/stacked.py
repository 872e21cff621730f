"""The base class for a model that trains in stacks."""

from collections.abc import Iterable, Mapping
from statistics import mode
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evo.organisms.interface import Organism
from evo.population.traits import Traits
from evo.trainers.stack.batches import moved
from evo.trainers.stack.passes import averaged
from evo.trainers.torch_internals import pytree


class Stacked(Organism):
    """Subclass this with `build`, `draw_batch`, `batch_loss`, and `evaluation_batches` or `evaluate`.

    Neighbouring slots then train as one model. A batch is an array or a tensor, or several in tuples, lists
    and dicts. It reaches `batch_loss` as tensors on the worker's device.
    """

    stack_size: int | None = None  # type: ignore[assignment]
    """The most individuals in a stack. By default it suits the device. With 1, each trains alone."""
    stack_evaluation: bool | None = None
    """Whether a stack is evaluated as one too. By default it is on a GPU, and on a CPU for small batches."""

    def draw_batch(self, traits: Traits, rng: np.random.Generator) -> Any:
        """Return one step's batch, always of the same shapes. A trait that the loss needs goes into it."""
        raise NotImplementedError(f"{type(self).__name__} must define draw_batch(self, traits, rng)")

    def batch_loss(self, model: Any, batch: Any) -> Tensor:
        """Return a batch's loss. This runs under `torch.func.vmap`, so it cannot branch on values."""
        raise NotImplementedError(f"{type(self).__name__} must define batch_loss(self, model, batch)")

    def evaluation_batches(self) -> Iterable[Any]:
        """Return the batches on which all individuals are evaluated. Their shapes may differ."""
        raise NotImplementedError(f"{type(self).__name__} must define evaluation_batches(self) or evaluate")

    def batch_metrics(self, model: Any, batch: Any) -> Mapping[str, Tensor]:
        """Return one number, or one for each example, by name. A metric is the mean of all that it is given.

        By default each example has its batch's loss, so that a batch counts by its length.
        """
        # The number of examples is the length that most of the batch's tensors have, or else the first's.
        examples = mode([len(part) for part in pytree.tree_leaves(batch) if part.ndim] or [1])
        return {"loss": torch.as_tensor(self.batch_loss(model, batch)).flatten().repeat(examples)}

    def loss(self, model: Any, traits: Traits, rng: np.random.Generator) -> Tensor:
        return self.batch_loss(model, moved(self.draw_batch(traits, rng), self.device))

    def evaluate(self, model: Any, traits: Traits) -> Mapping[str, Any]:
        parts = []
        for batch in self.evaluation_batches():
            metrics = self.batch_metrics(model, moved(batch, self.device))
            parts.append({name: torch.as_tensor(values)[None] for name, values in metrics.items()})
        return {name: values[0] for name, values in averaged(parts, self.config.selection.sharing).items()}
