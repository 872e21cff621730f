"""Short forms of the scripts that take long or need a GPU."""

import subprocess
import sys

import pytest

from tests import support


def script(name, *arguments, env=None):
    command = [sys.executable, support.ROOT / "scripts" / name, *map(str, arguments)]
    done = subprocess.run(command, env=support.environment(env), capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.slow
def test_the_gpu_check_needs_neither_ray_nor_redis():
    done = script("gpu-check", "--device", "cpu", "--steps", 20, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.stdout.count("ok  ") == 15
    assert not {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()} & {"ray", "redis"}
