"""A child of another shape than its parent keeps the overlap of each tensor, and the rest is as built."""

from collections import defaultdict

import torch

from evo.storage import model_state
from evo.storage.model_state import EXTRA_STATE, Tensors


def overlaid(base: torch.Tensor, top: torch.Tensor | None) -> torch.Tensor:
    """Return `base` with the values of `top` wherever both have an index. Other ranks have no overlap."""
    if top is None or top.ndim != base.ndim:
        return base
    if top.shape == base.shape:
        return top.to(base.dtype)
    overlap = tuple(slice(min(sizes)) for sizes in zip(base.shape, top.shape, strict=True))
    result = base.detach().clone()
    result[overlap].copy_(top[overlap])
    return result


def fitted(saved: Tensors, model: torch.nn.Module) -> Tensors:
    """Return a whole model's saved weights in the shapes of this newly built one."""
    built = model_state.tensors_of(model)
    weights = {
        name: overlaid(base, saved.get(name)) for name, base in built.items() if EXTRA_STATE not in name
    }
    # A lazy module and extra state have no shape to keep to.
    for name in model.state_dict().keys() - weights.keys():
        inherited = _under(name, saved) if name.endswith(EXTRA_STATE) or name not in built else {}
        weights |= inherited or _under(name, built)
    return weights


def fitted_optimizer(state: Tensors, before: Tensors, model: torch.nn.Module) -> Tensors:
    """Fit an optimiser's state, named KIND/PARAMETER/..., to a model whose weights were `before`.

    Moments keep their overlap, and are 0 elsewhere. A parameter with state of any other form starts afresh.
    """
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    keys_by_parameter = defaultdict(list)
    for key in state:
        keys_by_parameter[key.split("/")[1] if "/" in key else ""].append(key)
    result: dict[str, torch.Tensor] = {}
    for name, keys in keys_by_parameter.items():
        moments = [key for key in keys if state[key].ndim and not key.endswith("/json")]
        if name not in before or before[name].shape == shapes.get(name):
            result |= {key: state[key] for key in keys}
        elif name in shapes and all(state[key].shape == before[name].shape for key in moments):
            result |= {key: state[key] for key in keys}
            result |= {key: overlaid(state[key].new_zeros(shapes[name]), state[key]) for key in moments}
    return result


def _under(name: str, tensors: Tensors) -> dict[str, torch.Tensor]:
    return {key: tensor for key, tensor in tensors.items() if f"{key}/".startswith(f"{name}/")}
