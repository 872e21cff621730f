"""The released commit, taken out of git."""

import shutil
import subprocess
import sys
from pathlib import Path

RELEASE = "2d29cd3"
ROOT = Path(__file__).resolve().parents[2]


def is_known():
    known = ["git", "cat-file", "-e", f"{RELEASE}^{{commit}}"]
    return shutil.which("git") and not subprocess.run(known, cwd=ROOT, capture_output=True).returncode


def unpacked(folder):
    """Without its tests, and with its own native kernel."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, check=True, capture_output=True).stdout
    folder.mkdir()
    subprocess.run(["tar", "-x", "--exclude=tests"], cwd=folder, input=archive, check=True)
    build = [sys.executable, "setup.py", "build_ext", "--inplace"]
    subprocess.run(build, cwd=folder, check=True, capture_output=True)
    return folder
