"""The model, written for a stack: every weight has a first axis that runs over individuals."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

CONTEXT = 32
PADDING = -1
_EPSILON = 1e-5


class MicroGPT(nn.Module):
    """One individual. Matrices are [input, output]; there are no biases and no gains."""

    def __init__(self, vocabulary: int, width: int, layers: int, heads: int, init_sd: float) -> None:
        super().__init__()
        self.layers, self.heads = layers, heads
        shapes = {"tokens": (vocabulary, width), "positions": (CONTEXT, width)}
        for layer in range(layers):
            shapes |= {
                f"attention_in_{layer}": (width, 3 * width),
                f"attention_out_{layer}": (width, width),
                f"mlp_in_{layer}": (width, 4 * width),
                f"mlp_out_{layer}": (4 * width, width),
            }
        self.shapes = shapes | {"head": (width, vocabulary)}
        for name, shape in self.shapes.items():
            self.register_parameter(name, nn.Parameter(torch.empty(shape).normal_(std=init_sd)))

    @property
    def weights(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.shapes]

    def forward(self, tokens: Tensor) -> Tensor:
        """Logits [sequence, place, token] for tokens [sequence, place]."""
        return logits([weight[None] for weight in self.weights], self.heads, tokens[None])[0]


def logits(weights: Sequence[Tensor], heads: int, tokens: Tensor) -> Tensor:
    """Logits [individual, sequence, place, token] for tokens [individual, sequence, place]."""
    embedding, positions, *layers, head = weights
    individuals, sequences, places = tokens.shape
    vocabulary, width = embedding.shape[1:]
    # As a matrix product, the look-up has a gradient that is deterministic on every device.
    chosen = tokens.reshape(individuals, -1, 1) == torch.arange(vocabulary, device=tokens.device)
    x = (
        torch.bmm(chosen.to(embedding.dtype), embedding).view(*tokens.shape, width)
        + positions[:, None, :places]
    )
    x = _normalised(x.flatten(1, 2))
    future = torch.full((places, places), -math.inf, dtype=x.dtype, device=x.device).triu(1)
    for first in range(0, len(layers), 4):
        attention_in, attention_out, mlp_in, mlp_out = layers[first : first + 4]
        mixed = torch.bmm(_normalised(x), attention_in).view(individuals * sequences, places, 3, heads, -1)
        query, key, value = mixed.permute(2, 0, 3, 1, 4).reshape(3, -1, places, width // heads)
        scores = torch.baddbmm(future, query, key.mT, alpha=(width // heads) ** -0.5)
        attended = torch.bmm(scores.softmax(-1), value).view(-1, heads, places, width // heads)
        x = torch.baddbmm(x, attended.transpose(1, 2).reshape(x.shape), attention_out)
        x = torch.baddbmm(x, torch.bmm(_normalised(x), mlp_in).relu_(), mlp_out)
    return torch.bmm(x, head).view(*tokens.shape, vocabulary)


def token_losses(weights: Sequence[Tensor], heads: int, sequences: Tensor) -> Tensor:
    """The loss [individual, sequence, place - 1] of each token after the first; 0 on padding."""
    predicted = logits(weights, heads, sequences[..., :-1])
    targets = sequences[..., 1:]
    losses = functional.cross_entropy(
        predicted.flatten(0, 2), targets.flatten(), ignore_index=PADDING, reduction="none"
    )
    return losses.view(targets.shape)


def _normalised(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + _EPSILON)
