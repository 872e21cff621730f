"""Where a mixture of experts sends each world's tokens."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from evo.organisms.microgpt.kernel import Sequences
from evo.organisms.microgpt.model import PADDING, MicroGPT

_BATCH = 256


def route_metrics(model: MicroGPT, held_out: Mapping[str, Sequences]) -> dict[str, float]:
    """Each expert's share of each world's routes, and the layers' mean mutual information, in nats."""
    shares = np.array([_shares(model, sequences) for sequences in held_out.values()])
    with np.errstate(divide="ignore", invalid="ignore"):
        terms = np.where(shares > 0, shares * np.log(shares / shares.mean(0)), 0)
    values = [terms.sum(2).mean(), *shares.ravel()]
    return dict(zip(route_names(list(held_out), *shares.shape[1:]), map(float, values), strict=True))


def route_names(worlds: Sequence[str], layers: int, experts: int) -> list[str]:
    own = (
        f"route_{layer}_{expert}_{w}" for w in worlds for layer in range(layers) for expert in range(experts)
    )
    return ["route_information", *own]


def _shares(model: MicroGPT, sequences: Sequences) -> np.ndarray:
    """[layer, expert], over the places that predict a token."""
    counts = 0
    for batch in torch.from_numpy(sequences).to(model.weights[0].device, torch.long).split(_BATCH):
        counts += model.routes(batch[:, :-1])[:, batch[:, 1:] != PADDING].sum(1).cpu().numpy()
    shares: np.ndarray = counts / np.sum(counts, 1, keepdims=True)
    return shares
