"""Products in C have the bits of torch's, or are left to torch."""

import ctypes
import itertools
import math
import mmap
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from evo import compiled
from evo.organisms.stacking import products
from evo.organisms.stacking.stack import with_one_nan
from evo.organisms.threads import on_threads
from evo.storage.weights import bits_of
from tests import own, support
from tests.evo.organisms.test_evaluating import READER, STACKED, attention, quickly

SIZES = [1, 2, 7, 15, 16, 17, 31, 32, 33, 50]
IS_QUICKER = products.is_quicker


@pytest.fixture(autouse=True)
def in_c(monkeypatch):
    """The forms of the products that have run in C, whoever has made the processor."""
    if shutil.which("gcc"):
        assert compiled.library("evo.organisms.stacking._products"), "the installation did not build it"
    if products.library() is None:
        pytest.skip("it needs a compiler and a processor with AVX-512")
    forms, multiply = [], products._multiply
    monkeypatch.setattr(products, "is_quicker", lambda: True)
    monkeypatch.setattr(
        products, "_multiply", lambda form, *more: forms.append(form) or multiply(form, *more)
    )
    products._proven.cache_clear()
    torch.manual_seed(0)
    with on_threads(1):
        yield forms
    products._proven.cache_clear()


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
        start, factor = (at_the_edge(1, rows, columns)[0], 0.3) if terms % 2 else (None, 1)
        found = products._multiply(form, start, factor, left, right, at_the_edge(2, rows, columns))
        assert same(found, literal(0 if start is None else start, factor, left, right, is_fused))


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
        start, alpha = torch.full((rows, columns), -math.inf).tril_(-1), rng.choice([1, 0.3, 0.3, 7, -1, 0])
        found = products.baddbmm(start, left, right, alpha=alpha)
        assert same(found, torch.baddbmm(start, left, right, alpha=alpha))


@pytest.mark.parametrize("columns", [8, 30])
def test_sums_that_underflow_have_torchs_signs(flushing, columns):
    left, right = torch.randn(16, 32, 24) * 1e-19, torch.randn(16, 24, columns) * 1e-19
    products.bmm_into(left, right, out := torch.empty(16, 32, columns))()
    assert same(out, torch.bmm(left, right))


def sums_in_order(monkeypatch, change=lambda product, left, right: product):
    def bmm(left, right, out=None):
        product = change(literal(0, 1, left, right, is_fused=True), left, right)
        return product if out is None else out.copy_(product)

    monkeypatch.setattr(torch, "bmm", bmm)
    monkeypatch.setattr(
        torch, "baddbmm", lambda start, a, b, alpha: literal(start, alpha, a, b, is_fused=True)
    )


def test_both_products_of_attention_run_in_c(monkeypatch, in_c):
    sums_in_order(monkeypatch)
    heads = torch.randn(3, 48, 4, 20, 8)
    for _ in ("with trials", "after them"):
        in_c.clear()
        found = quickly(attention, *heads, is_causal=True)
    assert len(in_c) == 2 and torch.allclose(found, attention(*heads, is_causal=True), atol=1e-5)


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
    sums_in_order(monkeypatch, change)
    call = products.bmm_into(torch.randn(1, 8, 2), torch.randn(1, 2, 9), torch.empty(1, 8, 9))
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


def test_it_is_for_one_thread_of_an_amd_processor():
    is_amd = "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    assert IS_QUICKER() == (is_amd and torch.backends.mkl.is_available())
    with on_threads(2):
        assert not IS_QUICKER()


def test_a_stacked_run_is_the_same_without_it(tmp_path, monkeypatch, in_c):
    def genealogy(name):
        in_c.clear()
        return support.genealogy(own.evolved(tmp_path / name, READER, STACKED, **{"development.steps": 6}))

    expected = genealogy("with its trials")
    assert genealogy("after them") == expected and (in_c or not IS_QUICKER())
    monkeypatch.setattr(products, "is_quicker", lambda: False)
    assert genealogy("without") == expected and not in_c
