"""State that is not one tensor, as named tensors, so that a checkpoint never holds a pickle.

A value that is stored under NAME becomes NAME/json, the bytes of its outline, and NAME/0, NAME/1, ... for the
tensors in it.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

OUTLINE = "/json"


def packed(name: str, value: object) -> dict[str, torch.Tensor]:
    """Raises TypeError for anything but tensors, numbers, text and None, in dicts, lists and tuples."""
    if isinstance(value, torch.Tensor):
        return {name: value}
    tensors: dict[str, torch.Tensor] = {}

    def outline(part: object) -> object:
        if isinstance(part, torch.Tensor):
            tensors[f"{name}/{len(tensors)}"] = part
            return {"tensor": len(tensors) - 1}
        if isinstance(part, dict):
            return {"dict": [[outline(key), outline(item)] for key, item in part.items()]}
        if isinstance(part, list | tuple):
            return {"list" if isinstance(part, list) else "tuple": [outline(item) for item in part]}
        if isinstance(part, np.number | np.bool_):
            part = part.item()
        if part is None or isinstance(part, bool | int | float | str):
            return part
        raise TypeError(
            f"{name} holds a {type(part).__name__}, and a checkpoint takes only tensors, numbers, text "
            "and None, in dicts, lists and tuples"
        )

    text = json.dumps(outline(value))
    return tensors | {name + OUTLINE: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}


def holds(tensors: Mapping[str, torch.Tensor], name: str) -> bool:
    return name in tensors or name + OUTLINE in tensors


def unpacked(
    name: str, tensors: Mapping[str, torch.Tensor], copy: Callable[[torch.Tensor], torch.Tensor]
) -> Any:
    """Return the value that was packed under a name, with the `copy` of each tensor."""
    if name in tensors:
        return copy(tensors[name])

    def filled(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        ((kind, inner),) = part.items()
        if kind == "tensor":
            return copy(tensors[f"{name}/{inner}"])
        if kind == "dict":
            return {filled(key): filled(item) for key, item in inner}
        return (list if kind == "list" else tuple)(map(filled, inner))

    return filled(json.loads(tensors[name + OUTLINE].cpu().numpy().tobytes()))
