"""The manual is true: its commands and snippets run, its links lead somewhere, and it lists every setting."""

import re
import shutil
import subprocess
import sys

import pytest

import actors
import ecology
import evo
from evo.config import Config
from evo.organisms.microgpt.organism import MicroGPTSettings
from evo.settings import flattened
from evo.traits import Trait
from tests import support

PAGES = sorted((support.ROOT / "docs").glob("*.md"))
README = support.ROOT / "README.md"
BLOCK = re.compile(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)


def steps(page):
    """A block with a title is a file to write. Otherwise bash and python are run, and sh is only shown."""
    return [block for block in BLOCK.findall(page.read_text()) if block[1] or block[0] in ("bash", "python")]


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    overrides = {"population.size": 4, "generations": 6}
    run = evo.create("quickstart", tmp_path_factory.mktemp("docs") / "first", overrides=overrides)
    evo.evolve(run)
    return run


@pytest.mark.parametrize(
    "page", [page for page in (README, *PAGES) if steps(page)], ids=lambda page: page.name
)
def test_a_page_runs_from_top_to_bottom(page, tmp_path, corpus, first_run):
    shutil.copytree(corpus, tmp_path / "texts")
    shutil.copytree(first_run, tmp_path / "runs" / "first")
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts" / "evoctl").symlink_to(shutil.which("evoctl", path=support.environment()["PATH"]))
    lines = ["import pathlib as _pathlib, subprocess as _subprocess"]
    for language, title, text in steps(page):
        if title:
            lines.append(f"_pathlib.Path({title!r}).write_text({text!r})")
        elif language == "bash":
            lines.append(f"_subprocess.run(['bash', '-euo', 'pipefail', '-c', {text!r}], check=True)")
        else:
            lines.append(text)
    (tmp_path / "page.py").write_text("\n".join(lines))
    done = subprocess.run(
        [sys.executable, "page.py"],
        cwd=tmp_path,
        env=support.environment({"TEST_NEEDS_PANDAS": "1"} if "import pandas" in page.read_text() else None),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES if f"(docs/{page.name})" not in README.read_text()] == []


def test_every_setting_is_documented():
    keys = [*flattened(Config().model_dump()), *Trait.model_fields]
    keys += [f"task.{key}" for key in MicroGPTSettings.model_fields]
    text = (support.ROOT / "docs" / "configuration.md").read_text()
    assert [key for key in keys if f"`{key}`" not in text] == []


def test_every_public_name_is_documented():
    text = (support.ROOT / "docs" / "architecture.md").read_text()
    names = [f"{package.__name__}.{name}" for package in (evo, ecology, actors) for name in package.__all__]
    assert [name for name in names if f"`{name}`" not in text] == []
