"""A program does less than its recording did, and gives the same bits."""

import math

import pytest
import torch
from torch import nn

from evo.organisms.stacking import calls, program
from evo.organisms.stacking.program import Program
from evo.organisms.stacking.recording import Recording
from evo.organisms.stacking.stack import Stack
from evo.storage.weights import bits_of

aten = torch.ops.aten
ODD = [0.0, -0.0, math.inf, -math.inf, math.nan, 1e-42, 3e38]
NUMBERS = [0.1, -3, 1e-50, 1e300, 2**24 + 1, 2**53 + 2**29 + 1, 2**63, True]
ARGUMENTS = {
    aten.bmm.default: lambda x: (x, x.mT),
    aten.gather.default: lambda x: (x, 2, x.argsort()),
    aten.mean.dim: lambda x: (x, [1], True),
    aten.sum.dim_IntList: lambda x: (x, [0, -1]),
    aten.pow.Tensor_Scalar: lambda x: (x, 3),
    aten.where.self: lambda x: (x > 0, x, -x),
}


def bits(tensor):
    return tensor.dtype, bits_of(tensor)


def drawn(dtype):
    x = torch.randn(3, 5, 37, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 9
    if dtype.is_floating_point:
        x[0, 0, : len(ODD)] = torch.tensor(ODD)
    return x.to(dtype)


def check_call(func, first, *rest, **options):
    own = first.clone()
    with Recording() as recording:
        result = func(own, *rest, **options)
    expected, (operation,) = bits(result), recording.operations
    result.zero_()
    own.copy_(first)
    calls.call_of(operation)()
    assert bits(result) == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_a_quick_call_has_the_bits_of_its_operation(dtype):
    x = drawn(dtype)
    for func in (*calls._FUNCTIONS, aten.bmm.default):
        check_call(func, *ARGUMENTS.get(func, lambda x: (x,))(x))
    for func in calls._ARITHMETIC:
        for first in (x, x[1, 1, 1]):
            for other in [*NUMBERS, *([first.roll(1)] if func._overloadname == "Tensor" else [])]:
                if not (other is True and "sub" in str(func)):
                    check_call(func, first, other)
    check_call(aten.add.Tensor, x, 0.1, alpha=0.3)
    check_call(aten.add.Scalar, x, 0.1, 0.3)
    check_call(aten.clone.default, x.mT, memory_format=torch.contiguous_format)
    check_call(aten._to_copy.default, x[1:], dtype=torch.int16)


@pytest.mark.parametrize("func", [aten.mul.Tensor, aten.div.Tensor, aten.add.Scalar])
def test_a_whole_number_keeps_its_type_rules(func):
    for other in (3, 0.1):
        check_call(func, drawn(torch.int32), other)


def programmed(loss, build=lambda: nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))):
    """The gradients of a repeat on other data, checked against a call's; and the number of its calls."""
    torch.manual_seed(0)
    stack, x = Stack({row: build() for row in range(3)}, 3), torch.randn(3, 7, 6)
    with Recording() as recording:
        recorded = stack.gradients(loss, x)
    made = Program(recording, recorded)
    made.run()
    x.normal_()
    with torch.random.fork_rng([]):
        found = made.run()
    assert [*map(bits, found)] == [*map(bits, stack.gradients(loss, x))]
    return found, len(made._calls)


def test_a_constant_is_made_once():
    _, few = programmed(lambda model, x: (model(x) * torch.ones(7, 6)).sum())
    assert programmed(lambda m, x: (m(x) * torch.full((7, 6), 2.0).triu(1).cos()).sum())[1] == few


def seeming_constant(model, x):
    total, other = torch.zeros(6), torch.ones(6)
    before = total + 1
    total[:3].add_(2)
    torch._foreach_mul_([other], 2)
    return (
        model(x) * before * total.exp() * other * torch.rand(6) + x.new_zeros(6).add_(x[0]) * model(x)
    ).sum()


def test_what_is_written_later_or_random_is_no_constant():
    found, _ = programmed(seeming_constant)
    assert all(gradient.any() for gradient in found)


@pytest.mark.parametrize("commutes", [True, False])
def test_a_weights_gradient_has_its_layout_if_the_blas_gives_the_same_bits_so(monkeypatch, commutes):
    really = program._commutes
    said = []
    monkeypatch.setattr(program, "_commutes", lambda *a: said.append(commutes and really(*a)) or said[-1])
    found, _ = programmed(lambda model, x: model(x).square().sum())
    assert [gradient.is_contiguous() for gradient in found[::2]] == said and len(said) == 2


def test_a_blas_that_sums_in_another_order_is_noticed(monkeypatch):
    def bmm(a, b):
        return (a.flip(2) @ b.flip(1)) if a.is_contiguous() else a @ b

    monkeypatch.setattr(torch.Tensor, "bmm", bmm)
    layouts = (((2, 1, 9), (9, 9, 1), 0), ((2, 9, 3), (27, 3, 1), 0))
    assert not program._commutes.__wrapped__(*layouts, torch.float32, 1)


SHARING = {
    "tied": lambda m, x: m[0](m[0](x)).sum() + m[2](x).sum(),
    "summed": lambda m, x: nn.functional.linear(x, m[0].weight + m[2].weight, m[0].bias + m[2].bias).sum(),
    "joined": lambda m, x: (x @ torch.cat([m[0].weight, m[2].weight]).T).sin().sum() + m[0].bias @ m[2].bias,
    "scaled": lambda m, x: (x @ (m[0].weight + 2 * m[2].weight).T + m[0].bias + m[2].bias).sin().sum(),
}


@pytest.mark.parametrize("loss", SHARING.values(), ids=SHARING)
def test_a_product_that_has_other_readers_is_left_as_it_is(loss):
    found, _ = programmed(loss)
    assert found[0].any() and found[2].any()
