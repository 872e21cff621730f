"""What people write in a loss or an optimiser trains in a stack as in the plain loop."""

import numpy as np
import pytest
import torch
from torch import nn

from evo.engine import worker
from evo.organisms.stacking.stack import Stack
from tests import support
from tests.evo.organisms.idioms import SAME, evolved


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.filterwarnings("error:An output with one or more elements was resized", "error:in a stack")
@pytest.mark.parametrize("members", SAME.values(), ids=SAME)
def test_a_stack_does_as_the_plain_loop_whoever_is_in_it(tmp_path, monkeypatch, members):
    plain = support.genealogy(evolved(tmp_path / "plain", members, "stack_size = 1"))
    for way in ("stack_evaluation = True", "stack_evaluation = False"):
        rows = support.genealogy(evolved(tmp_path / way[19:], members, way))
        assert [row["risk"] for row in rows] == pytest.approx([row["risk"] for row in plain], rel=1e-4)
        with monkeypatch.context() as patch:
            patch.setattr(worker, "_stacks", lambda births, organism: ([birth] for birth in births))
            assert support.genealogy(evolved(tmp_path / f"alone {way[19:]}", members, way)) == rows


def test_each_row_has_its_own_samples_of_a_distribution():
    def loss(model, _):
        normal = torch.distributions.Normal(model["zero"].detach(), 1.0)
        return model["zero"] @ (normal.rsample() + torch.empty(2000).uniform_(-1, 1))

    torch.manual_seed(0)
    stack = Stack({row: nn.ParameterDict({"zero": torch.zeros(2000)}) for row in range(3)}, 3)
    (samples,) = stack.gradients(loss, ())
    assert np.cov(samples) == pytest.approx(np.eye(3) * (1 + 1 / 3), abs=0.15)
