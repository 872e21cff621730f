"""The built-in language models' loss against their teachers."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy


def token_losses(logits: Tensor, targets: Tensor, taught: Iterable[Tensor], imitation: float) -> Tensor:
    """Return each position's cross-entropy against the teachers' mean and the true token, mixed.

    `logits` and each of `taught` are [position, token]. A negative target is padding, with a loss of 0.
    """
    with torch.no_grad():
        mean, count = torch.zeros_like(logits, dtype=torch.float32), 0
        for teacher in taught:
            mean += teacher.float().softmax(-1)
            count += 1
    imitating = cross_entropy(logits.float(), mean / count, reduction="none")
    learning = cross_entropy(logits.float(), targets.clamp(min=0), reduction="none")
    return torch.where(targets >= 0, imitation * imitating + (1 - imitation) * learning, 0)
