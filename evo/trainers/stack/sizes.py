"""How large a stack is by default, and whether a CPU evaluates it as one."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from evo.trainers.stack.batches import moved
from evo.trainers.torch_internals import pytree

TRIAL_ROWS = 4
"""The trials have this many rows, so that their verdicts do not depend on the size that is chosen."""
USUAL_ROWS = 10
_STACKS = 16
_MOST_ROWS, _MOST_WEIGHTS = 128, 2**21
"""In a larger stack on a CPU, the calls that it saves are as nothing."""
_MOST_VALUES = 2**18
"""With more intermediate values in a batch, a stack outgrows the cache, and one at a time is quicker."""


def rows_of_stacks(population: int, most: float) -> int:
    """Return the number of rows that fits the population into as few equal stacks as will do."""
    stacks = -(-population // int(min(most, population)))
    return -(-population // stacks)


def size_on_a_cpu(population: int, weights: int) -> int:
    """A large population gets larger stacks, but enough of them for the cores of one machine.

    The number of workers is left out, as it must change no row.
    """
    return max(USUAL_ROWS, min(population // _STACKS, _MOST_ROWS, _MOST_WEIGHTS // max(weights, 1)))


@torch.no_grad()
def has_small_batches(organism: Any, model: torch.nn.Module) -> bool:
    """Return whether the evaluation's first batch computes so little that its calls set the time."""
    batch = moved(next(iter(organism.evaluation_batches())), organism.device)
    with _Counting() as counting:
        organism.batch_metrics(model.eval(), batch)
    return bool(counting.values <= _MOST_VALUES)


class _Counting(TorchFunctionMode):
    values = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.values += sum(one.numel() for one in pytree.tree_leaves(result) if isinstance(one, torch.Tensor))
        return result
