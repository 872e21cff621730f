"""Running the examples on a page of the manual."""

import re
import shutil
import subprocess
import sys

import evo
from tests import support

BLOCK = re.compile(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)


def steps(page):
    """A block with a title is a file to write. Otherwise bash and python are run, and sh is only shown."""
    return [block for block in BLOCK.findall(page.read_text()) if block[1] or block[0] in ("bash", "python")]


def first_run(out):
    """What the pages call runs/first."""
    evo.evolve(evo.create("quickstart", out, overrides={"population.size": 4, "generations": 6}))
    return out


def run(page, folder, corpus, first, examples=support.ROOT / "examples"):
    shutil.copytree(examples, folder / "examples")
    shutil.copytree(corpus, folder / "texts")
    shutil.copytree(first, folder / "runs" / "first")
    (folder / "scripts").mkdir()
    (folder / "scripts" / "evoctl").symlink_to(shutil.which("evoctl", path=support.environment()["PATH"]))
    lines = ["import pathlib as _pathlib, subprocess as _subprocess"]
    for language, title, text in steps(page):
        if title:
            lines.append(f"_pathlib.Path({title!r}).write_text({text!r})")
        elif language == "bash":
            lines.append(f"_subprocess.run(['bash', '-euo', 'pipefail', '-c', {text!r}], check=True)")
        else:
            lines.append(text)
    (folder / "page.py").write_text("\n".join(lines))
    done = subprocess.run(
        [sys.executable, "page.py"],
        cwd=folder,
        env=support.environment(),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
