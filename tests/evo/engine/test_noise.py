import ctypes
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from evo import compiled
from evo.engine import noise
from evo.storage.weights import bits_of
from tests import own, support


@pytest.fixture
def in_c():
    if not shutil.which("gcc") and noise.in_c() is None:
        pytest.skip("installed without a C compiler")
    return noise.in_c()


def same_bits(ours, theirs):
    return ours.shape == theirs.shape and ours.numpy().tobytes() == theirs.tobytes()


@pytest.mark.parametrize("seed", range(3))
def test_the_numbers_are_numpys_and_leave_the_generator_where_it_would(in_c, seed):
    ours, theirs = np.random.default_rng(seed), np.random.default_rng(seed)
    for shape in [(), (1,), (0, 3), (7, 3, 5), (3_000_001,), (2,)]:
        assert same_bits(in_c(ours, shape), theirs.standard_normal(shape, np.float32))
        assert ours.bit_generator.state == theirs.bit_generator.state


def test_they_are_numpys_on_both_sides_of_every_layers_limit(in_c):
    def beginning_with(word):
        bits.state = start | {"has_uint32": 1, "uinteger": word}
        return rng

    def takes_one_word(word):
        beginning_with(word).standard_normal(dtype=np.float32)
        return bits.state["state"] == start["state"]

    rng = np.random.Generator(bits := np.random.PCG64(1))
    start = bits.state
    for layer in range(256):
        limit = 0
        for step in (2**power for power in reversed(range(23))):
            limit += step * takes_one_word((limit + step - 1) << 9 | layer)
        for place in {0, 1, max(limit - 1, 0), limit, limit + 1, 2**23 - 1}:
            for word in (place << 9 | sign << 8 | layer for sign in (0, 1)):
                expected = beginning_with(word).standard_normal(3, np.float32)
                assert same_bits(in_c(beginning_with(word), (3,)), expected), word


@pytest.mark.parametrize("has_another", [False, True])
def test_a_numpy_that_draws_otherwise_is_left_to_it(in_c, monkeypatch, has_another):
    library, numpys = compiled.library, SimpleNamespace()
    if has_another:
        numpys.random_standard_normal_f = ctypes.CDLL(np.random._generator.__file__).random_standard_uniform_f
    monkeypatch.setattr(compiled, "library", lambda name: numpys if "numpy" in name else library(name))
    assert noise.in_c.__wrapped__() is None


def test_torchs_defaults_do_not_change_the_numbers(in_c):
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            drawn = noise.normal(np.random.default_rng(0), (9,))
    finally:
        torch.set_default_dtype(torch.float32)
    assert same_bits(drawn, np.random.default_rng(0).standard_normal(9, np.float32))


def test_a_run_is_the_same_without_a_compiler(in_c, tmp_path, monkeypatch):
    settings = {"mutation.weight_sigma": 0.1}
    expected = support.genealogy(own.evolved(tmp_path / "with", **settings))
    monkeypatch.setattr(compiled, "library", lambda name: None)
    monkeypatch.setattr(noise, "in_c", noise.in_c.__wrapped__)
    assert support.genealogy(own.evolved(tmp_path / "without", **settings)) == expected


@pytest.mark.parametrize(
    "odd",
    [None, torch.zeros(0, 3), torch.ones(5).bfloat16(), torch.ones(5).double(), torch.ones(2**18)],
    ids=["none", "empty", "bfloat16", "float64", "large"],
)
def test_a_model_gets_the_bits_of_one_draw_for_each_tensor(odd, monkeypatch):
    monkeypatch.setattr(noise, "normal", Mock(wraps=noise.normal))
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator) for shape in [(), (7,), (33, 65), (1,), (2, 3, 5, 7)]]
    values += [values[2].T, values[4].to(memory_format=torch.channels_last), *([] if odd is None else [odd])]
    parameters = [torch.nn.Parameter(tensor.clone()) for tensor in values]
    noise.add(parameters, 0.3, ours := np.random.default_rng(0))
    theirs = np.random.default_rng(0)
    for parameter, before in zip(parameters, values, strict=True):
        drawn = torch.from_numpy(theirs.standard_normal(before.shape, np.float32))
        assert bits_of(parameter) == bits_of(before.clone().add_(drawn.to(before), alpha=0.3))
    assert noise.normal.call_count == (1 if odd is None else len(values))
    assert ours.bit_generator.state == theirs.bit_generator.state


def test_a_model_with_nothing_to_train_gets_none():
    noise.add([], 0.3, rng := np.random.default_rng(0))
    assert rng.random() == np.random.default_rng(0).random()


def test_a_parameter_that_is_a_negated_view_gets_its_noise():
    parameter = torch.nn.Parameter(torch.full((3,), 2j).conj().imag)
    noise.add([parameter], 1, np.random.default_rng(0))
    assert parameter.tolist() == (np.random.default_rng(0).standard_normal(3, np.float32) - 2).tolist()
