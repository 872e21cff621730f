"""Small classifiers that show what can be read from a vector."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

_HIDDEN = 128
_EPOCHS = 20
_BATCH = 250
_RATE = 0.03


def accuracies(codes: Tensor, labels: Tensor, test_codes: Tensor, test_labels: Tensor) -> dict[str, float]:
    """The share of test sentences whose labels [sentence, column] are all read right. Uses torch's generator.

    "chance" is the score of always giving the commonest answer of the training set.
    """
    whiten = _whitening(codes)
    width, columns, classes = codes.shape[1], labels.shape[1], int(labels.max()) + 1
    probes = {
        "linear": nn.Linear(width, classes * columns),
        "nonlinear": nn.Sequential(
            nn.Linear(width, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, classes * columns)
        ),
    }
    answers, counts = labels.unique(dim=0, return_counts=True)
    guesses = {"chance": answers[counts.argmax()]}
    for name, probe in probes.items():
        _fit(probe, whiten(codes), labels)
        guesses[name] = probe(whiten(test_codes)).unflatten(1, (classes, columns)).argmax(1)
    return {name: float((guess == test_labels).all(1).double().mean()) for name, guess in guesses.items()}


def _whitening(codes: Tensor) -> Callable[[Tensor], Tensor]:
    """Gives every direction the same variance, so that a probe finds a faint one as soon as a strong one."""
    mean = codes.mean(0)
    variances, directions = torch.linalg.eigh(torch.cov(codes.double().T))
    matrix = (directions / (variances + 1e-6 * variances.max() + 1e-30).sqrt()).float()
    return lambda vectors: (vectors - mean) @ matrix


@torch.enable_grad()  # type: ignore[no-untyped-call, unused-ignore]
def _fit(probe: nn.Module, inputs: Tensor, labels: Tensor) -> None:
    optimizer = torch.optim.AdamW(probe.parameters(), fused=True)
    for epoch in range(_EPOCHS):
        optimizer.param_groups[0]["lr"] = _RATE * (1 - epoch / _EPOCHS)
        for batch in torch.randperm(len(inputs)).split(_BATCH):
            scores = probe(inputs[batch]).unflatten(1, (-1, labels.shape[1]))
            functional.cross_entropy(scores, labels[batch]).backward()
            optimizer.step()
            optimizer.zero_grad()
