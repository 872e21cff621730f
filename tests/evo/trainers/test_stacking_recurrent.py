"""Recurrent layers in a stack, against torch's own."""

import copy
import itertools

import pytest
import torch
from torch import nn

from tests.evo.trainers.stacking import called

LAYERS = [
    (kind, {"num_layers": 2, "bias": bias, "bidirectional": both, "batch_first": not both, **more})
    for kind, more in (
        (nn.LSTM, {}),
        (nn.LSTM, {"proj_size": 2}),
        (nn.GRU, {}),
        (nn.RNN, {}),
        (nn.RNN, {"nonlinearity": "relu"}),
    )
    for bias, both in itertools.product((True, False), repeat=2)
]
CELLS = [(nn.LSTMCell, {}), (nn.GRUCell, {}), (nn.RNNCell, {"bias": False, "nonlinearity": "relu"})]


@pytest.mark.parametrize(("kind", "options"), LAYERS + CELLS)
def test_recurrent_layers_have_torchs_gradients(monkeypatch, kind, options):
    def loss(model, x):
        if isinstance(model, nn.RNNCellBase):
            outputs = model(x[1], model(x[0]))
        else:
            model.flatten_parameters()
            outputs = model(x, model(x.flip(0))[1]), model(x[0])
        parts = torch.utils._pytree.tree_leaves(outputs)
        return sum((part.flatten() * torch.arange(part.numel()).sin()).sum() for part in parts)

    # As on a GPU.
    monkeypatch.setattr(
        nn.RNNBase, "flatten_parameters", lambda self: [w.data_ptr() for w in self._flat_weights]
    )
    torch.manual_seed(0)
    models, x = [kind(4, 3, **options).double() for _ in range(2)], torch.randn(2, 3, 5, 4).double()
    losses, leaves = called(copy.deepcopy(models), loss, x)
    found = torch.autograd.grad(losses.sum(), leaves)
    for row, model in enumerate(models):
        expected = torch.autograd.grad(loss(model, x[row]), list(model.parameters()))
        torch.testing.assert_close([gradient[row] for gradient in found], list(expected))


def test_a_recurrent_layer_drops_out_between_its_layers_alone():
    def outputs(model):
        x = torch.ones(2, 5, 4)
        return called([model, model], lambda model, x: model(x)[0], x)[0]

    torch.manual_seed(0)
    first, second = outputs(layer := nn.GRU(4, 8, 2, dropout=0.5))
    assert first.all() and not torch.allclose(first, second)
    torch.testing.assert_close(*outputs(layer.eval()))
