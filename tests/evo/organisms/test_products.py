"""Products and attention in C have the bits of torch's, or are left to torch."""

import ctypes
import itertools
import math
import mmap
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

from evo import compiled
from evo.organisms.stacking import attention as heads
from evo.organisms.stacking import evaluating, native, products, trials
from evo.organisms.stacking.stack import with_one_nan
from evo.organisms.threads import on_threads
from evo.storage.weights import bits_of
from tests import own, support
from tests.evo.organisms.test_evaluating import READER, STACKED, attention

SIZES = [1, 2, 7, 15, 16, 17, 31, 32, 33, 50]
IS_QUICKER = native.is_quicker


@pytest.fixture(autouse=True)
def in_c(monkeypatch):
    """The forms of all that has run in C, whoever has made the processor."""
    if shutil.which("gcc"):
        assert compiled.library("evo.organisms.stacking._native"), "the installation did not build it"
    if native.library() is None:
        pytest.skip("it needs a compiler and a processor with AVX-512")
    forms, multiply = [], products._multiply
    monkeypatch.setattr(native, "is_quicker", lambda: True)
    monkeypatch.setattr(native, "is_intel", lambda: False)
    monkeypatch.setattr(
        products, "_multiply", lambda form, *more: forms.append(form) or multiply(form, *more)
    )
    attend = heads._in_c
    monkeypatch.setattr(heads, "_in_c", lambda form, *more: forms.append(form) or attend(form, *more))
    for verdicts in (products._proven_bmm, products._proven_linear, heads._proven):
        monkeypatch.setattr(verdicts, "known", {})
    torch.manual_seed(0)
    with on_threads(1):
        yield forms


def at_the_edge(count, rows, columns, is_turned=False):
    """Random matrices that end where the memory does, so that an access past them kills the process."""
    size = 4 * count * rows * columns
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), np.uint8)
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + pages), mmap.PAGESIZE, 0)
    numbers = torch.from_numpy(memory[pages - size : pages].view(np.float32)).normal_()
    return numbers.view(count, columns, rows).mT if is_turned else numbers.view(count, rows, columns)


def literal(start, factor, left, right, is_fused):
    total = torch.zeros(len(left), left.shape[1], right.shape[2])
    for a, b in zip(left.split(1, 2), (factor * right).split(1, 1), strict=True):
        total = (total.double() + a.double() * b.double()).float() if is_fused else total + a * b
    return start + total


def same(ours, theirs):
    return ours.shape == theirs.shape and bits_of(with_one_nan(ours)) == bits_of(with_one_nan(theirs))


@pytest.mark.parametrize("turned", [*itertools.product([False, True], repeat=2)], ids=str)
@pytest.mark.parametrize("is_fused", [True, False])
def test_each_sum_runs_in_order_and_nothing_past_a_matrix_is_touched(turned, is_fused):
    rows_in_turn = itertools.cycle([8, 9, 15, 16, 30, 41, 13])
    for terms, columns in itertools.product([*SIZES, 255, 256], SIZES):
        rows = next(rows_in_turn)
        left, right = at_the_edge(2, rows, terms, turned[0]), at_the_edge(2, terms, columns, turned[1])
        form = products._Form((2, rows, terms, columns), (*left.stride(), *right.stride()), is_fused)
        bias = at_the_edge(1, 1, columns)[0, 0] if terms % 2 else None
        found = products._multiply(form, left, right, bias, at_the_edge(2, rows, columns))
        assert same(found, literal(0 if bias is None else bias, 1, left, right, is_fused))


def laid_out(rng, count, rows, columns):
    """As a view may be, and with numbers of all kinds."""
    table = torch.randn(count, 2 * rows + 1, 2 * columns + 1) * rng.choice([1, 1, 1e-19, 1e-21, 1e-30, 1e19])
    if rng.random() < 0.3:
        table.view(-1)[rng.integers(table.numel(), size=5)] = torch.tensor(
            [0, -0.0, math.inf, math.nan, 1e-42]
        )
    part = table[:, 1 : rows + 1, 1 : columns + 1]
    views = [part, part.contiguous(), part.mT.contiguous().mT, table[:, 1::2, 1::2]]
    views += [part[:1].expand_as(part), part[:, :1].expand_as(part), part[..., :1].expand_as(part)]
    return views[rng.choice(7, p=[0.25, 0.25, 0.3, 0.05, 0.05, 0.05, 0.05])]


@pytest.fixture(params=[False, True], ids=["denormals", "flushed"])
def flushing(request):
    torch.set_flush_denormal(request.param)
    yield
    torch.set_flush_denormal(False)


@pytest.mark.parametrize("seed", range(4))
def test_any_product_has_torchs_bits(seed, flushing):
    rng = np.random.default_rng(seed)
    for _ in range(60):
        count, (rows, terms, columns) = rng.choice([1, 3, 10]), rng.choice([*SIZES, 64, 200, 257], 3)
        left, right = laid_out(rng, count, rows, terms), laid_out(rng, count, terms, columns)
        products.bmm_into(left, right, out := torch.full((count, rows, columns), math.nan))()
        assert same(out, torch.bmm(left, right))


@pytest.mark.parametrize("usual", [functional.linear, evaluating._in_onednn], ids=["blas", "onednn"])
def test_any_linear_layer_has_torchs_bits(usual, flushing):
    rng = np.random.default_rng(0)
    for _ in range(80):
        rows, terms, columns = rng.choice([*SIZES, 64, 200, 257], 3)
        x, weight = laid_out(rng, rng.choice([1, 3]), rows, terms), laid_out(rng, 1, columns, terms)[0]
        x = x.contiguous() if rng.random() < 0.8 else x
        weight = weight if weight.T.is_contiguous() else weight.contiguous()
        bias = laid_out(rng, 1, 1, columns)[0, 0].contiguous() if rng.random() < 0.5 else None
        assert same(products.linear(usual, x, weight, bias), usual(x, weight, bias))


@pytest.mark.parametrize("strides", [(16, 16, 1), (16, 32768, 1), (16, 2**40, 1)])
@pytest.mark.parametrize("requires_grad", [False, True])
@torch.no_grad()
def test_the_stride_of_an_axis_of_size_one_changes_no_bit(strides, requires_grad):
    x, weight = torch.randn(2048, 16).as_strided((2048, 1, 16), strides), torch.randn(16, 16)
    weight.requires_grad_(requires_grad)
    assert same(products.linear(functional.linear, x, weight, None), functional.linear(x, weight))
    left, right = x[:256].transpose(0, 1), weight.detach()[None]
    products.bmm_into(left, right, out := torch.empty(1, 256, 16))()
    assert same(out, torch.bmm(left, right))


def test_a_trial_holds_only_for_the_settings_that_it_had(monkeypatch):
    parts, matmul = torch.randn(3, 16, 4, 32, 16), torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        for is_enabled in (False, True):
            monkeypatch.setattr(torch.backends.mkldnn, "enabled", is_enabled)
            assert same(heads.attention(*parts, True, None), heads._in_torch(*parts, True, None))
    finally:
        matmul.fp32_precision = before


@pytest.mark.parametrize("seed", range(4))
def test_any_attention_has_the_bits_of_the_turned_one(seed, flushing):
    rng = np.random.default_rng(seed)
    for _ in range(25):
        count, places, size = rng.choice([3, 16]), rng.choice([*SIZES, 12, 64]), rng.choice([4, 8, 8, 9, 15])
        parts = torch.randn(count, places, 3, 3, size).permute(2, 0, 3, 1, 4)
        parts = list(parts.contiguous() if rng.random() < 0.5 else parts)
        for _ in range(rng.integers(3)):
            odd = laid_out(rng, 3 * count, places, size).unflatten(0, (count, 3))
            parts[rng.integers(3)] = odd if odd.stride(3) == 1 else odd.contiguous()
        options = rng.random() < 0.5, rng.choice([None, None, 0.01, 4, 0, -1, math.log(2)])
        found, expected = heads.attention(*parts, *options), heads._in_torch(*parts, *options)
        assert same(found, expected) and found.stride() == expected.stride()


@pytest.mark.parametrize("columns", [8, 30])
def test_sums_that_underflow_have_torchs_signs(flushing, columns):
    left, right = torch.randn(16, 32, 24) * 1e-19, torch.randn(16, 24, columns) * 1e-19
    products.bmm_into(left, right, out := torch.empty(16, 32, columns))()
    assert same(out, torch.bmm(left, right))


@pytest.mark.parametrize("terms", [1, 2, 24])
@pytest.mark.parametrize("count", [1, 3])
def test_sums_of_negative_zeros_have_torchs_signs(count, terms):
    left, right = torch.zeros(count, 33, terms), -torch.ones(count, terms, 50)
    products.bmm_into(left, right, out := torch.empty(count, 33, 50))()
    assert same(out, torch.bmm(left, right))
    for usual in (functional.linear, evaluating._in_onednn):
        assert same(products.linear(usual, left, right[0].T, None), usual(left, right[0].T, None))


def sums_in_order(monkeypatch, change=lambda product, left, right: product, scales_first=True):
    def bmm(left, right, out=None):
        product = change(literal(0, 1, left, right, is_fused=True), left, right)
        return product if out is None else out.copy_(product)

    monkeypatch.setattr(torch, "bmm", bmm)

    def baddbmm(start, left, right, alpha=1, out=None):
        first, last = (alpha, 1) if scales_first else (1, alpha)
        product = change(start + last * literal(0, first, left, right, is_fused=True), left, right)
        return product if out is None else out.copy_(product)

    monkeypatch.setattr(torch, "baddbmm", baddbmm)
    return lambda x, weight, bias: bmm(x[None], weight.T[None])[0] + (-0.0 if bias is None else bias)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("places", "size"), [(8, 8), (16, 15), (17, 9), (30, 8), (33, 16), (49, 11), (64, 8)]
)
@pytest.mark.parametrize("scales_first", [True, False], ids=["as-on-amd", "as-on-intel"])
def test_attention_runs_in_c_and_touches_nothing_past_its_heads(
    monkeypatch, places, size, is_causal, scales_first
):
    sums_in_order(monkeypatch, scales_first=scales_first)
    parts = [at_the_edge(21, places, size).view(7, 3, places, size) for _ in range(3)]
    expected = heads._in_torch(*parts, is_causal, 0.4)
    heads.attention(*parts, is_causal, None)
    monkeypatch.setattr(heads, "_in_torch", None)
    monkeypatch.setattr(torch, "empty_like", lambda like: at_the_edge(21, places, size).view_as(like))
    assert same(heads.attention(*parts, is_causal, 0.4), expected)
    torch.testing.assert_close(expected, attention(*parts, is_causal=is_causal, scale=0.4))


def test_slices_of_a_table_are_one_case_and_many_shapes_end_the_trials(monkeypatch, in_c):
    usual, weight = sums_in_order(monkeypatch), torch.randn(3, 2)
    monkeypatch.setattr(trials, "_MOST_CASES", 2)
    ran = []
    for x in (*torch.randn(24, 2).split(8), torch.randn(9, 2), torch.randn(10, 2), torch.randn(8, 2)):
        in_c.clear()
        assert same(products.linear(usual, x, weight, None), usual(x, weight, None))
        ran.append(min(len(in_c), 2))
    assert ran == [2, 1, 1, 2, 0, 1]


@pytest.mark.parametrize("other", [lambda x: x.mT, lambda x: x[:1, :1, :1].clone().expand(2, 8, 8)])
def test_a_factor_may_get_other_memory_between_calls(monkeypatch, in_c, other):
    sums_in_order(monkeypatch)
    left, right, out = (torch.randn(2, 8, 8) for _ in range(3))
    call = products.bmm_into(left, right, out)
    right.data = other(right)
    call()
    assert same(out, torch.bmm(left, right))


def in_another_corner(product, left, right):
    product[:, -1, -1] = literal(0, 1, left.flip(2), right.flip(1), is_fused=True)[:, -1, -1]
    return product


@pytest.mark.parametrize(
    ("change", "is_alike"),
    [
        (lambda product, *_: product, True),
        (in_another_corner, False),
        (lambda product, *_: product.where(product != 0, -0.0), False),
    ],
    ids=["alike", "corner", "zero"],
)
def test_a_blas_that_differs_at_all_keeps_its_products(monkeypatch, in_c, change, is_alike):
    usual, parts = sums_in_order(monkeypatch, change), torch.randn(3, 8, 8, 8, 8)
    calls = [
        products.bmm_into(torch.randn(1, 8, 2), torch.randn(1, 2, 9), torch.empty(1, 8, 9)),
        partial(products.linear, usual, torch.randn(8, 2), torch.randn(9, 2), None),
        partial(heads.attention, *parts, False, None),
    ]
    for call in calls:
        call()
        in_c.clear()
        call()
        assert bool(in_c) == is_alike


@pytest.mark.parametrize(
    "odd",
    [
        lambda a, b, out: (a.double(), b.double(), out.double()),
        lambda a, b, out: (a.bfloat16(), b.bfloat16(), out.bfloat16()),
        lambda a, b, out: (torch._neg_view(a), b, out),
        lambda a, b, out: (a, torch._efficientzerotensor(b.shape), out),
        lambda a, b, out: (a, b, out.mT.contiguous().mT),
        lambda a, b, out: (a[..., :0], b[:, :0], out),
        lambda a, b, out: (a[:0], b[:0], out[:0]),
    ],
    ids=["double", "bfloat16", "negated", "zero", "turned", "termless", "empty"],
)
def test_other_tensors_are_left_to_torch(monkeypatch, in_c, odd):
    sums_in_order(monkeypatch)
    call = products.bmm_into(*odd(torch.randn(2, 8, 4), torch.randn(2, 4, 9), torch.empty(2, 8, 9)))
    assert call.func is torch.bmm and not in_c


@pytest.mark.parametrize("is_transposed", [False, True])
def test_on_intels_processors_only_a_transposed_factor_goes_to_c(monkeypatch, in_c, is_transposed):
    sums_in_order(monkeypatch)
    monkeypatch.setattr(native, "is_intel", lambda: True)
    left, right, out = torch.randn(2, 8, 4), at_the_edge(2, 4, 9, is_transposed), torch.empty(2, 8, 9)
    products.bmm_into(left, right, out)()
    assert bool(in_c) == is_transposed and same(out, torch.bmm(left, right))


def test_it_is_for_one_thread():
    assert native.conditions() and IS_QUICKER() == torch.backends.mkl.is_available()
    with on_threads(2):
        assert not native.conditions()


@pytest.mark.parametrize("is_intel", [False, True])
def test_a_stacked_run_is_the_same_without_it(tmp_path, monkeypatch, in_c, is_intel):
    monkeypatch.setattr(native, "is_intel", lambda: is_intel)

    def genealogy(name):
        in_c.clear()
        return support.genealogy(own.evolved(tmp_path / name, READER, STACKED, **{"development.steps": 6}))

    expected = genealogy("with its trials")
    assert genealogy("after them") == expected and (in_c or not IS_QUICKER())
    monkeypatch.setattr(native, "is_quicker", lambda: False)
    assert genealogy("without") == expected and not in_c
