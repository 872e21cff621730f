"""The manual is true: its commands and snippets run, its links lead somewhere, and it lists every setting."""

import re

import pytest

import actors
import ecology
import evo
from evo.config import Config
from evo.organisms.microgpt.organism import MicroGPTSettings
from evo.population.traits import Trait
from evo.settings import flattened
from tests import pages, support

PAGES = sorted((support.ROOT / "docs").glob("*.md"))
README = support.ROOT / "README.md"


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    return pages.first_run(tmp_path_factory.mktemp("docs") / "first")


@pytest.mark.parametrize(
    "page", [page for page in (README, *PAGES) if pages.steps(page)], ids=lambda page: page.name
)
@pytest.mark.slow
def test_a_page_runs_from_top_to_bottom(page, tmp_path, corpus, first_run):
    pages.run(page, tmp_path, corpus, first_run)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", pages.BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", pages.BLOCK.sub("", page.read_text())):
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
