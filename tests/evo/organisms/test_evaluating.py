"""The quicker kernels of an evaluation give what torch's do, and stand aside where they would not."""

import math
import runpy
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import evo
from evo.organisms.stacking import evaluating, native
from tests import own, support

attention = functional.scaled_dot_product_attention
HEADS = (48, 4, 20, 6)
STACKED = "class Plain(evo.Stacked): pass\n"
READER = """
def build(self):
    return nn.ModuleList([nn.Linear(16, 96), nn.Linear(32, 16)])

def draw_batch(self, traits, rng):
    return rng.standard_normal((1, 20, 16), dtype="float32")

def batch_loss(self, model, x):
    parts = model[0](x).view(len(x), 20, 3, 4, 8).permute(2, 0, 3, 1, 4)
    heard = nn.functional.scaled_dot_product_attention(*parts, is_causal=True)
    return (model[1](heard.transpose(1, 2).reshape(len(x), 20, 32)) - x).square().mean()

def evaluation_batches(self):
    return [torch.arange(100 * 20 * 16.0).sin().view(100, 20, 16)]
"""


@pytest.fixture(autouse=True)
def taken(monkeypatch):
    """The quicker kernels that have run, with oneDNN's whatever the processor."""
    support.need(torch.backends.mkldnn.is_available(), "torch has no oneDNN")
    monkeypatch.setitem(evaluating._REPLACEMENTS, functional.linear, evaluating._linear)
    monkeypatch.setattr(native, "is_quicker", lambda: False)  # test_products.py compares C with these.
    names = []

    def noting(name, kernel, /, *given, **options):
        names.append(name)
        return kernel(*given, **options)

    for owner, name in ((evaluating, "attention"), (torch.ops.mkldnn, "_linear_pointwise")):
        monkeypatch.setattr(owner, name, partial(noting, name, getattr(owner, name)))
    torch.manual_seed(0)
    return names


def quickly(function, *given, **options):
    with torch.no_grad(), evaluating.quick_kernels(nn.Identity()):
        return function(*given, **options)


def literal(query, key, value, is_causal=False, scale=None):
    scores = query.double() @ key.double().mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -math.inf)
    return (scores.softmax(-1) @ value.double()).float()


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)])
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 0.0}, {"scale": -0.7}])
def test_attention_has_the_literal_values_and_torchs_layout(taken, order, options):
    back = torch.tensor(order).argsort().tolist()
    parts = [torch.randn([HEADS[axis] for axis in order]).permute(back) for _ in range(3)]
    found = quickly(attention, *parts, **options)
    torch.testing.assert_close(found, literal(*parts, **options))
    assert taken and found.stride() == attention(*parts, **options).stride()


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("sign", [1, -1])
def test_attention_whose_odds_overflow_or_underflow(taken, sign, is_causal):
    query, value = 9 + torch.rand(HEADS), torch.randn(HEADS)
    found = quickly(attention, query, sign * query, value, is_causal=is_causal)
    torch.testing.assert_close(found, literal(query, sign * query, value, is_causal), atol=1e-3, rtol=0)
    assert taken


def test_a_diverged_example_spares_the_others():
    parts = torch.randn(3, *HEADS)
    parts[0, 0] = math.nan
    torch.testing.assert_close(quickly(attention, *parts), attention(*parts), equal_nan=True)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("layout", [torch.clone, lambda x: x.mT.contiguous().mT])
def test_a_linear_layer_has_the_literal_values(taken, has_bias, layout):
    x, weight, bias = layout(torch.randn(30, 21, 67)), layout(torch.randn(53, 67)), torch.randn(53)
    found = quickly(functional.linear, x, nn.Parameter(weight), bias=bias if has_bias else None)
    expected = x.double() @ weight.double().T + has_bias * bias
    torch.testing.assert_close(found, expected.float(), atol=1e-4, rtol=0)
    assert taken and found.is_contiguous()


def test_the_processors_maker_is_known_without_the_c_library(monkeypatch):
    monkeypatch.setattr(native, "library", lambda: None)
    assert native.is_intel.__wrapped__() == ("Intel" in torch.cpu.get_capabilities()["cpu_name"])


@pytest.mark.parametrize("is_intel", [False, True])
@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
def test_linear_layers_are_replaced_only_where_mkl_leaves_avx512_unused(monkeypatch, is_intel, capability):
    monkeypatch.setattr(native, "is_intel", lambda: is_intel)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    replaced = runpy.run_path(evaluating.__file__)["_REPLACEMENTS"]
    assert (functional.linear in replaced) == (capability == "AVX512" and not is_intel)


def outcome(call):
    torch.manual_seed(1)
    try:
        found = call()
    except RuntimeError as error:
        return str(error)
    return found.dtype, found.requires_grad, found.stride(), found.tolist()


def tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent[0]


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_all_else_is_left_to_torch_with_its_errors(taken):
    q, x, w = torch.randn(HEADS), torch.randn(600, 64), nn.Parameter(torch.randn(64, 64))
    linear = partial(functional.linear, x)
    calls = [
        partial(attention, q, q, q, torch.randn(20, 20)),
        partial(attention, q, q, q, dropout_p=0.5),
        partial(attention, q, q[:, :2], q[:, :2], enable_gqa=True),
        partial(attention, q, q[:, :, :5], q[:, :, :5], is_causal=True),
        partial(attention, q, q, q.double()),
        partial(attention, *[q.flatten(0, 1)] * 3),
        partial(attention, *[q[:2]] * 3),
        partial(attention, *[q.repeat(1, 1, 1, 3)] * 3),
        partial(attention, q.mT.contiguous().mT, q, q),
        partial(
            sdpa_kernel(SDPBackend.MATH)(attention), *[q.transpose(1, 2).contiguous().transpose(1, 2)] * 3
        ),
        partial(linear, w.repeat(1, 2)[:, :64]),
        partial(linear, x.flatten().unfold(0, 64, 1)[:64]),
        partial(linear, w.detach(), out=torch.empty(600, 64)),
        partial(linear, w[:, :63]),
        partial(linear, w[0]),
        partial(linear, w.double()),
        partial(linear, w, w[0, :1]),
        partial(linear, w, w[:, 0]),
        partial(linear, w, x),
        partial(linear, w.to_sparse()),
        partial(torch.enable_grad(linear), w),
        partial(torch.autocast("cpu")(linear), w),
        partial(torch.func.vmap(linear), w[None]),
        partial(tangent, linear, w.detach()),
    ]
    for call in calls:
        assert outcome(partial(quickly, call)) == outcome(torch.no_grad(call))
    assert not taken


def test_a_tensor_given_as_the_scale_stays_as_it_is(taken):
    parts, scale = torch.randn(3, *HEADS), torch.tensor(0.5)
    torch.testing.assert_close(quickly(attention, *parts, scale=scale), literal(*parts, scale=0.5))
    assert taken and scale == 0.5


def test_an_infinite_key_spares_the_places_before_it():
    parts = torch.randn(3, *HEADS)
    parts[1, :, :, -1] = math.inf
    found, expected = (call(*parts, is_causal=True) for call in (partial(quickly, attention), attention))
    torch.testing.assert_close(found[:, :, :-1], expected[:, :, :-1])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_what_follows_the_calls_sees_torchs_own(taken):
    layer, x = nn.Linear(64, 64), torch.randn(600, 64)

    def counted():
        with FlopCounterMode(display=False) as counter:
            layer(x)
        return counter.get_total_flops()

    assert quickly(counted) == 2 * 600 * 64 * 64
    assert torch.equal(quickly(torch.compile(layer, backend="aot_eager", fullgraph=True), x), layer(x))
    assert torch.equal(quickly(torch.jit.trace, layer, x, check_trace=False)(x), layer(x))
    assert not taken


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("place", ["model", "JUDGE"])
def test_torchs_own_transformer_keeps_its_fused_path(tmp_path, place):
    """Only that path gives 0 on padding."""
    above = f"""
    {STACKED}
    def reader():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    JUDGE = reader()
    """
    members = f"""
    quick_evaluation = {place != "JUDGE"}

    def build(self):
        return reader() if {place == "model"} else nn.Linear(1, 1)

    def evaluation_batches(self):
        return [torch.randn(2, 3, 8)]

    def batch_metrics(self, model, x):
        padded = torch.tensor([[False, False, True]] * 2)
        return {{"loss": {place}(x, src_key_padding_mask=padded) != 0}}
    """
    run = own.evolved(tmp_path, members, above, generations=0, **{"development.steps": 0})
    assert [row["risk"] for row in support.genealogy(run)] == pytest.approx([2 / 3] * 2)


def test_a_run_with_stacks_takes_them_and_repeats_its_bits(tmp_path, taken):
    def genealogy(size):
        members = f"{READER}\nstack_size = {size}"
        return own.evolved(tmp_path / str(size), members, STACKED, **{"development.steps": 2})

    alone = support.genealogy(genealogy(1))
    assert not taken
    rows = support.genealogy(run := genealogy(3))
    assert set(taken) == {"attention", "_linear_pointwise"}
    assert [row["risk"] for row in rows] == pytest.approx([row["risk"] for row in alone], rel=1e-4)
    assert evo.evaluate(run, [rows[-1]["id"]])[0]["metric_loss"] == rows[-1]["metric_loss"]
    assert evo.replay(run, rows[-1]["id"])["equal"]
