"""The model: a small GPT without biases or gains."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

CONTEXT = 32
PADDING = -1
EPSILON = 1e-5


class MicroGPT(nn.Module):
    """One individual. Matrices are [input, output]; there are no biases and no gains.

    With `experts`, an MLP's hidden units are those of all its experts side by side, which a router weighs.
    With `by_head`, attention's matrices have axes for the heads, so that a model of another width overlaps
    them head by head.
    """

    def __init__(
        self,
        vocabulary: int,
        width: int,
        layers: int,
        heads: int,
        init_sd: float,
        *,
        experts: int = 0,
        active: int = 0,
        by_head: bool = False,
    ) -> None:
        super().__init__()
        self.layers, self.heads, self.active = layers, heads, active
        hidden = 4 * width * (experts or 1)
        shapes = {"tokens": (vocabulary, width), "positions": (CONTEXT, width)}
        for layer in range(layers):
            shapes |= {
                f"attention_in_{layer}": (width, 3 * width),
                f"attention_out_{layer}": (width, width),
                f"mlp_in_{layer}": (width, hidden),
                f"mlp_out_{layer}": (hidden, width),
            }
        self.shapes = shapes | {"head": (width, vocabulary)}
        self.shapes |= {f"router_{layer}": (width, experts) for layer in range(layers) if experts}
        split = (
            {"attention_in": (width, 3, heads, -1), "attention_out": (heads, -1, width)} if by_head else {}
        )
        for name, shape in self.shapes.items():
            values = torch.empty(shape).normal_(std=init_sd).view(split.get(name.rpartition("_")[0], shape))
            self.register_parameter(name, nn.Parameter(values))

    @property
    def weights(self) -> list[Tensor]:
        """The weights, each as a matrix."""
        held: dict[str, Any] = self._parameters  # A module's attributes are slow to find.
        own = ((held[n] if n in held else getattr(self, n), shape) for n, shape in self.shapes.items())
        return [weight if weight.ndim == 2 else weight.view(shape) for weight, shape in own]

    def forward(self, tokens: Tensor) -> Tensor:
        """Logits [sequence, position, token] for tokens [sequence, position]."""
        return logits(self.weights, self.heads, tokens, self.active)

    def token_losses(self, sequences: Tensor) -> Tensor:
        """Return the loss [sequence, position - 1] of each token after the first. It is 0 on padding."""
        predicted, targets = self(sequences[:, :-1]), sequences[:, 1:]
        losses = functional.cross_entropy(
            predicted.flatten(0, 1), targets.flatten(), ignore_index=PADDING, reduction="none"
        )
        return losses.view(targets.shape)

    def routes(self, tokens: Tensor) -> Tensor:
        """Which experts are active: [layer, sequence, position, expert]."""
        found: list[Tensor] = []
        logits(self.weights, self.heads, tokens, self.active, found)
        return torch.stack(found).view(self.layers, *tokens.shape, -1)


def logits(
    weights: Sequence[Tensor], heads: int, tokens: Tensor, active: int = 0, routes: list[Tensor] | None = None
) -> Tensor:
    """Logits [sequence, position, token] for tokens [sequence, position].

    With `active` experts, the weights end in a router for each layer, and `routes` gains each layer's choice.
    """
    weights, routers = without_routers(weights, active)
    embedding, positions, *layers, head = weights
    sequences, length = tokens.shape
    vocabulary, width = embedding.shape
    # As a matrix product, the look-up has a gradient that is deterministic on every device.
    chosen = tokens.reshape(-1, 1) == torch.arange(vocabulary, device=tokens.device)
    x = (chosen.to(embedding.dtype) @ embedding).view(*tokens.shape, width) + positions[:length]
    x = _normalised(x.flatten(0, 1))
    future = torch.full((length, length), -math.inf, dtype=x.dtype, device=x.device).triu(1)
    for first in range(0, len(layers), 4):
        attention_in, attention_out, mlp_in, mlp_out = layers[first : first + 4]
        mixed = (_normalised(x) @ attention_in).view(sequences, length, 3, heads, -1)
        query, key, value = mixed.permute(2, 0, 3, 1, 4).reshape(3, -1, length, width // heads)
        scores = torch.baddbmm(future, query, key.mT, alpha=(width // heads) ** -0.5)
        attended = torch.bmm(scores.softmax(-1), value).view(-1, heads, length, width // heads)
        x = torch.addmm(x, attended.transpose(1, 2).reshape(x.shape), attention_out)
        given = _normalised(x)
        hidden = (given @ mlp_in).relu_()
        if routers:
            # As in Switch Transformer, odds are not renormalised: a lone route then has a gradient.
            odds = (given @ routers[first // 4]).softmax(-1)
            is_active = likeliest(odds, active, -1)
            hidden = (hidden.unflatten(-1, (odds.shape[-1], -1)) * (odds * is_active)[..., None]).flatten(-2)
            if routes is not None:
                routes.append(is_active)
        x = torch.addmm(x, hidden, mlp_out)
    return (x @ head).view(*tokens.shape, vocabulary)


def without_routers(weights: Sequence[Tensor], active: int) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """The dense model's weights, and the routers."""
    dense = len(weights) - (len(weights) - 3) // 5 if active else len(weights)
    return weights[:dense], weights[dense:]


def likeliest(odds: Tensor, count: int, dim: int) -> Tensor:
    """True for so many along an axis. A tie goes to the first."""
    return odds.argsort(descending=True, stable=True, dim=dim).argsort(dim) < count


def _normalised(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPSILON)
