"""`evaluation.average`: a birth's result is the mean of its weights after each step."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim.swa_utils import get_swa_multi_avg_fn

from evo.trainers.models import is_statistic

LAST = "last/"
"""How a checkpoint's `optimizer` begins the names of the weights that training goes on from."""


class RunningMean:
    """The mean of the values that some tensors have at each call of `add`, in at least single precision."""

    def __init__(self) -> None:
        self.count = 0
        self._means: dict[str, Tensor] = {}

    @torch.no_grad()
    def add(self, tensors: Mapping[str, Tensor]) -> None:
        now = {name: one.to(torch.promote_types(one.dtype, torch.float32)) for name, one in tensors.items()}
        self._means |= {name: one.clone() for name, one in now.items() if name not in self._means}
        if now:
            get_swa_multi_avg_fn()([self._means[name] for name in now], list(now.values()), self.count)
        self.count += 1

    @torch.no_grad()
    def swap_into(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Give the tensors their means, and return copies of the values that they had."""
        last = {name: one.clone() for name, one in tensors.items() if name in self._means}
        for name in last:
            tensors[name].copy_(self._means[name])
        return last


def averaged_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters that train, and the running statistics. Other buffers keep their last values."""
    parameters = {name: one for name, one in model.named_parameters() if one.requires_grad}
    statistics = {name: one for name, one in model.named_buffers() if is_statistic(name)}
    return {name: one for name, one in (parameters | statistics).items() if not is_lazy(one) and one.numel()}


def last_weights(handed_on: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return, by the model's names, those in a checkpoint's `optimizer`."""
    return {name.removeprefix(LAST): handed_on[name] for name in handed_on if name.startswith(LAST)}
