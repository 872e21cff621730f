"""One gradient of a stack against the plain loop's, to find what no refusal has foreseen."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from evo.organisms.interface import in_train_mode
from evo.organisms.seeding import seed_globals
from evo.organisms.stacking.batches import Batches, Form, moved
from evo.organisms.stacking.organism import Stacked
from evo.organisms.stacking.stack import Stack
from evo.population.traits import TraitValues, founder_traits
from evo.randomness import stream

_NOTABLE = 0.01
"""Of the gradient's norm. Below it lie a GPU's TF32, and a ReLU that rounding puts on its other side."""


def differences(organism: Stacked) -> list[str]:
    """A warning, or none. Errors are left to the first birth."""
    with suppress(Exception, SystemExit):
        # Their random numbers would differ, so a model with dropout is compared in eval mode.
        both = _gradients(organism, training=True) or _gradients(organism, training=False) or {}
        gaps = {name: float((plain - stacked).double().norm()) for name, (plain, stacked) in both.items()}
        norm = float(torch.cat([plain.flatten() for plain, _ in both.values()]).double().norm())
        gap = sum(own**2 for own in gaps.values()) ** 0.5
        if gap > norm * max(_NOTABLE, *(10 * torch.finfo(plain.dtype).eps for plain, _ in both.values())):
            worst = max(gaps, key=lambda name: gaps[name])
            return [
                f"in a stack, a model's gradient is off the plain loop's by {gap / max(norm, gap):.0%}, "
                f"most in {worst}: let batch_loss() take all that differs between individuals from the "
                "batch, parameters and buffers, or set stack_size = 1"
            ]
    return []


def _gradients(organism: Stacked, *, training: bool) -> dict[str, tuple[Tensor, Tensor]] | None:
    """Of a founder's parameters, alone and beside another whose code runs. None if the loss is random."""
    config, device = organism.config, organism.device

    def seed(slot: int) -> None:
        seed_globals(stream(config.seed, "comparison", 0, slot), device)

    def built(slot: int) -> nn.Module:
        seed(slot)
        model = organism.build().to(device)
        return in_train_mode(model, organism._evo_rules) if training else model.eval()

    def drawn(slot: int) -> object:
        seed(slot)
        traits = TraitValues(founder_traits(config.traits, config.seed, slot))
        return organism.draw_batch(traits, stream(config.seed, "comparison", 1, slot))

    def loss(model: nn.Module, batch: object) -> Tensor:
        with _WithoutAutocast(device):
            return organism.batch_loss(model, batch)

    stack, batches = Stack({0: built(0), 1: (model := built(1))}, 2), Batches(Form.of(drawn(1)), 2)
    for slot in (1, 0):
        batches.put(slot, drawn(slot))
    batch = moved(batches.whole(), device)
    seed(2)
    stacked = stack.gradients(loss, batch)
    batch = moved(drawn(1), device)
    seed(2)
    before = _generators(device)
    loss(model, batch).backward()
    if _generators(device) != before:
        return None
    found = {}
    for name, gradient in zip(stack.trained, stacked, strict=True):
        plain, zero = model.get_parameter(name).grad, torch.zeros_like(model.get_parameter(name))
        found[name] = zero if plain is None else plain, zero if gradient is None else gradient[1]
    return found


class _WithoutAutocast(TorchFunctionMode):
    """Its rounding would hide a difference, or pass for one."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch.autocast(self._device.type, enabled=False):
            return func(*args, **kwargs or {})


def _generators(device: torch.device) -> list[bytes]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return [state.numpy().tobytes() for state in states]
