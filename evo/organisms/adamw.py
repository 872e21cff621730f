"""The default optimiser without torch.optim, whose Python costs as much as a small model's update.

It gives the bits and the stored state of `torch.optim.AdamW(fused=True)`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from evo.config import Optimizer
from evo.population.traits import Traits
from evo.storage import nested

MOMENTS = ("exp_avg", "exp_avg_sq")


def update(adam: Optimizer, rate: float, decay: float, tensors: Sequence[list[Tensor]]) -> None:
    """`tensors` are the weights, their gradients, both moments, and the counts of steps with this one."""
    weights, gradients, first, second, steps = tensors
    torch._fused_adamw_(
        weights, gradients, first, second, [], steps,
        lr=rate, beta1=adam.betas[0], beta2=adam.betas[1], eps=adam.eps, weight_decay=decay,
        amsgrad=False, maximize=False,
    )  # fmt: skip


def decay_of(adam: Optimizer, traits: Traits) -> float:
    return float(traits.get("weight_decay", adam.weight_decay))


def is_dense(parameter: Tensor) -> bool:
    """The kernel takes any tensor's elements to be adjacent, and would write outside a slice."""
    if is_lazy(parameter) or parameter.layout != torch.strided or parameter.is_contiguous():
        return True
    return torch.empty_like(parameter, device="meta").stride() == parameter.stride()


def state_key(parameter: str) -> str:
    return f"AdamW/{parameter}"


class PlainAdamW:
    def __init__(self, model: torch.nn.Module, adam: Optimizer, traits: Traits) -> None:
        self._parameters, self._adam = dict(model.named_parameters()), adam
        self._decay = decay_of(adam, traits)
        self._states: dict[str, dict[str, Tensor]] = {}

    @staticmethod
    def suits(model: torch.nn.Module) -> bool:
        """Whether one call of the kernel takes all its parameters."""
        parameters = list(model.parameters())
        return len({(p.dtype, p.device) for p in parameters}) == 1 and all(
            type(p) is torch.nn.Parameter and p.is_floating_point() and is_dense(p) for p in parameters
        )

    def step(self, rate: float, backward: Callable[[], None]) -> None:
        backward()
        rows = []
        for name, parameter in self._parameters.items():
            if (gradient := parameter.grad) is None:
                continue
            if gradient.is_sparse:
                raise TypeError(f"{name} has sparse gradients, which AdamW cannot take: define optimizer()")
            if not (state := self._states.get(name)):
                state = self._states[name] = {"step": parameter.new_zeros((), dtype=torch.float32)}
                state |= {moment: torch.zeros_like(parameter) for moment in MOMENTS}
            rows.append((parameter, gradient, state[MOMENTS[0]], state[MOMENTS[1]], state["step"]))
            parameter.grad = None
        if rows:
            tensors = [list(column) for column in zip(*rows, strict=True)]
            with torch.no_grad():
                torch._foreach_add_(tensors[-1], 1)
                update(self._adam, rate, self._decay, tensors)

    def warnings(self) -> Iterator[str]:
        yield from ()

    def state(self) -> dict[str, Tensor]:
        packed = (nested.packed(state_key(name), state) for name, state in self._states.items())
        return {key: tensor for part in packed for key, tensor in part.items()}

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        """The kernel assumes that a moment has its parameter's strides."""
        for name, parameter in self._parameters.items():
            if nested.holds(saved, key := state_key(name)) and (state := nested.unpacked(key, saved)):
                self._states[name] = state
                state["step"] = torch.as_tensor(state["step"], dtype=torch.float32, device=parameter.device)
                state |= {moment: torch.empty_like(parameter).copy_(state[moment]) for moment in MOMENTS}
