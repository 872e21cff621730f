"""scripts/gpu-check, on the CPU."""

import subprocess
import sys

import pytest

from tests import support


def checked(*parts, env=None):
    command = [sys.executable, support.ROOT / "scripts/gpu-check", *parts, "--device=cpu", "--steps=20"]
    done = subprocess.run(command, env=support.environment(env), capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.slow
def test_the_parts_in_one_process_need_neither_ray_nor_redis():
    done = checked("builtin", "frozen", "stacks", "language", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.stdout.count("ok  ") == 24
    assert not {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()} & {"ray", "redis"}


@pytest.mark.slow
def test_the_part_on_ray_survives_its_kill():
    assert checked("ray").stdout.count("ok  ") == 3
