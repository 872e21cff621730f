"""A child of another shape than its parent: it keeps the overlap of each tensor, and the rest is as built."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from evo.storage import model_state
from evo.storage.model_state import EXTRA_STATE, Tensors
from evo.storage.weights import Checkpoint


def overlaid(own: torch.Tensor, given: torch.Tensor | None) -> torch.Tensor:
    """`own`, with the values of `given` where both have an index. With other axes, they have none."""
    if given is None or given.ndim != own.ndim:
        return own
    if given.shape == own.shape:
        return given.to(own.dtype)
    common = tuple(slice(min(sizes)) for sizes in zip(own.shape, given.shape, strict=True))
    result = own.detach().to("cpu", copy=True)
    result[common] = given[common]
    return result


def fitted(checkpoint: Checkpoint, model: torch.nn.Module) -> Checkpoint:
    """Of a whole model: its weights in the shapes of this newly built one."""
    built, saved = model_state.tensors_of(model), checkpoint.weights
    state = model.state_dict()
    weights = {name: overlaid(own, saved.get(name)) for name, own in built.items() if EXTRA_STATE not in name}
    # What a lazy module or extra state holds has no shape to keep to.
    for name in state.keys() - weights.keys():
        inherited = _under(name, saved) if name.endswith(EXTRA_STATE) or name not in built else {}
        weights |= inherited or _under(name, built)
    return replace(checkpoint, weights=weights)


def fitted_optimizer(state: Tensors, before: Tensors, model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """An optimiser's state, named KIND/PARAMETER/..., for a model whose weights were `before`.

    Moments keep their overlap, and are 0 elsewhere. A parameter with state of any other form starts afresh.
    """
    shapes, by_parameter = {name: p.shape for name, p in model.named_parameters()}, dict[str, list[str]]()
    for key in state:
        by_parameter.setdefault(key.split("/")[1] if "/" in key else "", []).append(key)
    found: dict[str, torch.Tensor] = {}
    for name, keys in by_parameter.items():
        if name not in before or before[name].shape == shapes.get(name):
            found |= {key: state[key].clone() for key in keys}
            continue
        moments = [key for key in keys if state[key].ndim and not key.endswith("/json")]
        if name in shapes and all(state[key].shape == before[name].shape for key in moments):
            found |= {key: state[key].clone() for key in keys if key not in moments}
            found |= {key: overlaid(state[key].new_zeros(shapes[name]), state[key]) for key in moments}
    return found


def _under(name: str, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {key: tensor for key, tensor in tensors.items() if f"{key}/".startswith(f"{name}/")}
