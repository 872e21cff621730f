"""A worker's steps reuse each other's memory."""

import platform

import pytest

from tests import own, support

COUNTING = """
def evaluate(self, model, traits):
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for _ in range(10):
        total = sum([torch.ones(2**18) for _ in range(16)])
    return {"loss": 0.0, "faults": resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before}
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left as they are")
@pytest.mark.parametrize("workers", ["0", "1"])
def test_tensors_of_a_megabyte_are_not_fetched_from_the_system_again_and_again(tmp_path, workers):
    config = own.write(tmp_path / "project", COUNTING, "import resource\n")
    support.evoctl("run", config, "--out", tmp_path / "run", "--workers", workers)
    pages_of_one_round = 16 * 2**20 // 4096
    assert min(row["metric_faults"] for row in support.genealogy(tmp_path / "run")) < pages_of_one_round
