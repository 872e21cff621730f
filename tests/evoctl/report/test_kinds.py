"""An evolution strategy, self-play and a user's own loop, wherever a run is shown."""

import re
from html import unescape

import numpy as np
import pytest

import evo
from evo.genealogy import scalars
from evo.runs.progress import Display
from evoctl.report import write_report
from evoctl.report.view import Views
from tests import support
from tests.evoctl import kinds
from tests.evoctl.report import random_runs
from tests.evoctl.report.test_findings import with_settings

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
OF_PARENTS = ["price", "selection", "sd", "z", "drift_sd", "effective_size", "independent"]


@pytest.fixture(scope="module")
def strategy(tmp_path_factory):
    return kinds.strategy(tmp_path_factory.mktemp("strategy"))


@pytest.fixture(scope="module")
def loop(tmp_path_factory):
    return kinds.own_loop(tmp_path_factory.mktemp("loop"))


def figures(report):
    return re.findall('<img alt="(.*?)"', unescape(report))


def test_a_strategy_shows_its_centres_and_no_statistics_of_parents(strategy, capsys):
    run = evo.open_genealogy(strategy)
    risks = run.table()["risk"].to_numpy().reshape(-1, 8)
    centres, rows = risks[:, 0].tolist(), [r for r in run.statistics().to_pylist() if r["quantity"] == "risk"]
    assert [row["mean"] for row in rows] == centres and risks.min() < min(centres)
    assert {row[name] for row in run.statistics().to_pylist() for name in OF_PARENTS} == {None}
    summary = run.summary()
    assert {summary["effective_size"], summary["risk"]["price"], summary["risk"]["drift_sd"]} == {None}
    assert summary["traits"]["unused"]["p_value"] is None
    assert run.individuals()["risk"].to_pylist()[:7] == sorted(centres)
    assert run.front().to_pylist() == [run.best()]
    tracked = scalars.curves(run.table(), run.record)
    assert tracked["risk/centre"].tolist() == centres and tracked["risk/best"][-1] == min(centres)
    np.testing.assert_allclose(tracked["risk/members_mean"], risks[:, 1:].mean(1))
    assert [curve["mean"] for curve in Views().of(run, None, None, None)["curves"]] == [centres]
    Display(run.record, 6).generation(run.table().slice(0, 8))
    line = f"generation 0/6  centre's risk {centres[0]:.4f} (members' mean {risks[0, 1:].mean():.4f})\n"
    assert capsys.readouterr().err == line
    assert "price" not in support.in_process("stats", strategy)
    report = write_report(strategy).read_text()
    assert figures(report) == ["Risk and traits"] and "common ancestor" not in report


def test_in_self_play_no_change_is_told_across_generations():
    run, _ = random_runs.evolved(with_settings(evaluation={"opponents": 2}))
    rows = run.statistics["risk"].slice(1)
    assert rows["change"].null_count == rows["transmission"].null_count == 12 and not rows["price"].null_count


def test_the_report_has_the_winners_curves(loop):
    assert figures(write_report(loop).read_text())[:2] == ["Risk and traits", "Training curves"]
    assert kinds.AWKWARD in unescape((loop / "report" / "curves.svg").read_text())


@pytest.mark.slow
def test_the_page_has_the_chosen_ones_curves_and_says_how_far_training_is_ahead(loop, serving, page):
    def ahead(route):
        route.fulfill(json=route.fetch().json() | {"ahead": 3})

    page.route(re.compile(r"/runs/\w+(\?.*)?$"), ahead)
    page.goto(f"{serving(loop)}#run?individual=7")
    page.wait_for_selector("#training:has-text('line of individual 7')")
    assert page.locator("#training h2").all_text_contents() == [kinds.AWKWARD, "loss"]
    drawn = [path.get_attribute("d").count("h0") for path in page.locator("#training .mean").all()]
    assert drawn == [6, 12] and not page.locator("#training i").count()
    page.wait_for_selector("#progress:has-text('3 more trained')")
    page.unroute_all(behavior="ignoreErrors")
