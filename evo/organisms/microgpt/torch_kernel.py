"""microgpt's losses and predictions in torch, for any device."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evo.organisms.microgpt.kernel import Sequences
from evo.organisms.microgpt.model import PADDING, MicroGPT

# Sequences per evaluation batch. On a CPU, larger ones outgrow the cache and are slower.
_BATCH = {"cpu": 48, "cuda": 4096}


class TorchKernel:
    def __init__(self, device: torch.device, heartbeat: Callable[[], None]) -> None:
        self._device, self._heartbeat = device, heartbeat

    @torch.no_grad()
    def losses(self, model: MicroGPT, sequences: Sequences) -> NDArray[np.float64]:
        def score(batch: Tensor) -> Tensor:
            self._heartbeat()
            return model.token_losses(batch)

        return by_length(score, sequences, _BATCH[self._device.type], self._device).astype(np.float64)

    @torch.no_grad()
    def predictions(self, model: MicroGPT, sequences: Sequences) -> NDArray[np.float32]:
        batches = as_tokens(sequences[:, :-1], self._device).split(4 * _BATCH[self._device.type])
        return torch.cat([model(batch) for batch in batches]).softmax(-1).cpu().numpy()


def by_length(
    score: Callable[[Tensor], Tensor], sequences: Sequences, size: int, device: torch.device
) -> NDArray[np.float32]:
    """Return the losses [..., sequence, position - 1] that `score` gives batches of sequences, in one copy.

    Sequences of like length go together, so that little padding is computed.
    """
    flat = sequences.reshape(-1, sequences.shape[-1])
    lengths = (flat != PADDING).sum(1)
    order, parts = np.argsort(lengths, kind="stable"), []
    for batch in np.array_split(order, -(-len(order) // size)):
        length = int(lengths[batch[-1]])
        losses = score(as_tokens(flat[batch, :length], device))
        parts.append(torch.nn.functional.pad(losses, (0, flat.shape[1] - length)))
    in_order: NDArray[np.float32] = torch.cat(parts, -2).cpu().numpy().take(order.argsort(), -2)
    return in_order.reshape(*in_order.shape[:-2], *sequences.shape[:-1], -1)


def as_tokens(sequences: Sequences, device: torch.device) -> Tensor:
    return torch.from_numpy(sequences).to(device).long()
