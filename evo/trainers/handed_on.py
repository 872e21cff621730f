"""State on a model that children inherit, but which is no part of its weights."""

from collections.abc import Mapping
from types import SimpleNamespace

import torch
from torch import Tensor, nn

from evo.storage import nested

PREFIX = "handed on/"
"""How a checkpoint's `optimizer` begins its names."""


class HandedOn(SimpleNamespace):
    """As an attribute of a model or of one of its modules, it passes its own attributes from parent to child.

    They are neither merged nor exported. They may hold tensors, arrays, bytes, generators, numbers, text and
    None, in dicts, lists, tuples and deques.
    """


def holders(model: nn.Module) -> dict[str, HandedOn]:
    return {
        f"{prefix}.{key}".lstrip("."): value
        for prefix, module in model.named_modules()
        for key, value in vars(module).items()
        if type(value) is HandedOn
    }


def packed(model: nn.Module) -> dict[str, Tensor]:
    parts = (
        nested.packed(PREFIX + name, vars(holder), exactly=True) for name, holder in holders(model).items()
    )
    return {name: tensor for part in parts for name, tensor in part.items()}


def restore(model: nn.Module, saved: Mapping[str, Tensor], device: torch.device | None = None) -> None:
    """A tensor that was on a GPU comes on `device` if that is given, and any other on the CPU."""
    if any(name.startswith(PREFIX) for name in saved):
        for name, holder in holders(model).items():
            if nested.holds(saved, PREFIX + name):
                vars(holder).update(
                    nested.unpacked(PREFIX + name, saved, lambda one: one.to("cpu", copy=True), device)
                )
