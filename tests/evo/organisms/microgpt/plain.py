"""microgpt as the paper describes it: one model, one sequence, torch's own layers and optimiser."""

import copy

import torch
from torch.nn import functional


def normalised(x):
    return functional.rms_norm(x, x.shape[-1:], eps=1e-5)


def logits(model, tokens):
    """`model` only lends its weights."""
    x = normalised(model.tokens[tokens] + model.positions[: len(tokens)])
    for layer in range(model.layers):
        mixed = normalised(x) @ getattr(model, f"attention_in_{layer}")
        heads = zip(*(part.chunk(model.heads, -1) for part in mixed.chunk(3, -1)), strict=True)
        attended = [functional.scaled_dot_product_attention(*head, is_causal=True) for head in heads]
        x = x + torch.cat(attended, -1) @ getattr(model, f"attention_out_{layer}")
        hidden = functional.relu(normalised(x) @ getattr(model, f"mlp_in_{layer}"))
        x = x + hidden @ getattr(model, f"mlp_out_{layer}")
    return x @ model.head


def losses(model, sequence):
    tokens = torch.tensor([token for token in sequence.tolist() if token >= 0])
    return functional.cross_entropy(logits(model, tokens[:-1]), tokens[1:], reduction="none")


def exact(model):
    """A copy in double precision."""
    return copy.deepcopy(model).double()


def gradient(model, sequence):
    return flat(torch.autograd.grad(losses(model, sequence).mean(), list(model.parameters())))


def train(model, sequences, rates, adam, weight_decay):
    optimizer = torch.optim.AdamW(
        model.parameters(), betas=adam.betas, eps=adam.eps, weight_decay=weight_decay
    )
    for sequence, rate in zip(sequences, rates, strict=True):
        optimizer.param_groups[0]["lr"] = float(rate)
        optimizer.zero_grad()
        losses(model, sequence).mean().backward()
        if adam.clip_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), adam.clip_norm)
        optimizer.step()


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])
