import subprocess
import sys

import numpy as np
import pytest
import torch

from evo.organisms.microgpt.model import MicroGPT
from evo.organisms.microgpt.torch_kernel import TorchKernel
from tests import support

SCRIPTS = support.ROOT / "scripts"


def test_the_baseline_is_the_same_model(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    from benchmarking.plain import Plain

    torch.manual_seed(0)
    ours, baseline = MicroGPT(30, 32, 2, 4, 0.15), Plain(30)
    tokens, positions, *matrices = ours.weights
    for theirs, own in zip(baseline.parameters(), [positions, tokens, *(m.T for m in matrices)], strict=True):
        theirs.detach().copy_(own.detach())
    sequences = np.random.default_rng(0).integers(30, size=(3, 31)).astype(np.int8)
    expected = TorchKernel(torch.device("cpu"), lambda: None).losses(ours, sequences)
    np.testing.assert_allclose(baseline.losses(sequences), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_the_gpu_parts_of_the_benchmark_run_on_a_cpu():
    command = [sys.executable, SCRIPTS / "benchmark", "gpu", "--smoke"]
    done = subprocess.run(command, env=support.environment(), capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("| Measurement | Result | Target |\n|---|---|---|\n| ResNet-18, Ray Tune")
    assert done.stdout.count("Ray Tune ÷ here") == 4
