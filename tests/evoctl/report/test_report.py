from itertools import pairwise
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pytest
from matplotlib.image import imread

import evo
from evoctl.report import selection, style, trees, trends, write_report
from evoctl.report.data import ReportData
from evoctl.report.layout import MAX_ROWS, Window, heights, traced
from tests.evo.genealogy import made_up, naive
from tests.evoctl import browsing, odd_runs

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


def subject_of(run):
    genealogy = evo.open_genealogy(run)
    return ReportData(genealogy.table(), genealogy.record)


@pytest.mark.slow
def test_the_report_stands_alone_and_keeps_names_as_text(page, tmp_path):
    run = browsing.awkward_run(tmp_path)
    report = write_report(run)
    figures = ["traits", "genealogy", "survivors", "founders", "selection", "ecology", "metrics"]
    assert report == run / "report" / "report.html"
    assert all(imread(report.with_name(f"{name}.png")).std() > 0.03 for name in figures)
    texts = {
        name: {
            text.text.strip()
            for text in ElementTree.parse(report.with_name(f"{name}.svg")).findall(".//{*}text")
        }
        for name in figures
    }
    assert {browsing.TRAIT, *browsing.CHOICES} <= texts["traits"]
    assert set(browsing.WORLDS) <= texts["ecology"] and browsing.METRIC in texts["metrics"]
    assert f"★ winner: {evo.open_genealogy(run).best()['id']}" in texts["genealogy"]

    page.goto(report.rename(tmp_path / "alone.html").as_uri())
    assert page.title() == page.inner_text("h1") == browsing.RUN
    assert {f"{browsing.TRAIT} (geometric)", browsing.METRIC} <= set(page.locator("td").all_inner_texts())
    keys = page.locator("details", has_text="Settings").locator("td").all_text_contents()
    assert "population.size" in keys and "stopping.patience" not in keys
    assert page.locator("i, script").count() == 0
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 7


@pytest.mark.parametrize("sizes", [[1] * 20_001, [600] * 70, [1]], ids=["long", "wide", "one founder"])
@pytest.mark.slow
def test_any_shape_of_run_gives_a_small_report(tmp_path, sizes):
    report = write_report(made_up.run(tmp_path / "run", sizes), tmp_path / "out")
    assert report.read_text().count("<img") == (5 if len(sizes) > 1 else 4)
    assert report.stat().st_size < 2_000_000


def test_a_run_without_founders_has_a_report_that_says_so(tmp_path):
    config = made_up.configured([3])
    run = made_up.write(tmp_path / "new", config, made_up.table(config, [3]).slice(0, 0))
    assert "no individuals yet" in write_report(run).read_text()


def test_diverged_and_undefined_values_can_be_drawn(tmp_path):
    config = made_up.configured([4] * 3, selection={"elites": 1})
    table = made_up.table(config, [4] * 3, metrics=["undefined"])
    for column, values in (("risk", [1.0, 1e308, 3e200, np.nan] * 3), ("metric_undefined", [np.nan] * 12)):
        table = table.set_column(table.column_names.index(column), column, pa.array(values))
    data = subject_of(made_up.write(tmp_path / "run", config, table))
    with style.styled():
        risk = trends.risk_and_traits(data)
        assert risk.axes[0].get_yscale() == "log"
        for figure in (risk, trends.metrics(data), trees.genealogy(data, data.quantity("risk"))):
            figure.draw_without_rendering()
        assert "not independent" in selection.diagnostics(data).axes[1].texts[0].get_text()


def test_the_curves_show_the_table(tmp_path):
    data = subject_of(made_up.run(tmp_path / "run", [21] * 5 + [11] * 3))
    rows = data.table.to_pylist()
    alphas = [[row["trait_alpha"] for row in naive.generation(rows, g)] for g in range(8)]
    spread = data.census.spread(data.quantity("trait_alpha").values)
    assert np.transpose([spread.low, spread.high]) == pytest.approx(
        np.array([np.quantile(a, [0.1, 0.9]) for a in alphas])
    )
    with style.styled():
        mean, winner, _ = trends.risk_and_traits(data).axes[1].lines
    assert mean.get_ydata() == pytest.approx([np.mean(values) for values in alphas])
    assert list(winner.get_ydata()) == [
        rows[i]["trait_alpha"] for i in naive.line(rows, naive.best(rows))[::-1]
    ]


def test_the_muller_plot_names_the_winners_founder_even_if_its_line_died_at_once(tmp_path):
    config = made_up.configured([60] * 3)
    table = made_up.table(config, [60] * 3)
    childless = min(set(range(60)) - set(table["parent_id"].to_pylist()))
    risks = np.where(np.arange(180) == childless, 0, table["risk"].to_numpy())
    table = table.set_column(table.column_names.index("risk"), "risk", pa.array(risks))
    with style.styled():
        (axes,) = trees.muller(subject_of(made_up.write(tmp_path / "run", config, table))).axes
    assert axes.get_legend().get_texts()[0].get_text().strip() == f"{childless} (winner)"


def test_no_lines_cross_and_a_window_keeps_the_winners_line(tmp_path):
    data = subject_of(made_up.run(tmp_path / "run", [300, 280, 400, 300, 300, 310]))
    rows, pedigree = data.table.to_pylist(), data.pedigree
    height = heights(pedigree)
    for generation in range(1, 6):
        ordered = sorted(naive.generation(rows, generation), key=lambda row: height[row["id"]])
        assert all(height[a["parent_id"]] <= height[b["parent_id"]] for a, b in pairwise(ordered))
    window = Window.of(pedigree, winner=1800, last=4, width=3)
    assert window.generations.tolist() == [rows[i]["generation"] for i in window.ids]
    assert window.ids[window.winning].tolist() == naive.line(rows, 1800)[3:0:-1]
    assert set(window.ids[window.surviving]) == set(window.ids) & set(naive.survivors(rows))
    assert len(window.ids) <= 3 * (MAX_ROWS + 1)
    lines = traced(pedigree, np.array([1800, 1700, 600]), np.array([0, 2, 5]))
    expected = [[*naive.line(rows, tip)[::-1], -1, -1, -1] for tip in (1800, 1700, 600)]
    assert lines.T.tolist() == sorted([line[g] for g in (0, 2, 5)] for line in expected)


def test_related_metrics_share_a_panel():
    names = [
        "loss",
        "loss_north",
        "held_out_loss",
        "exact_match",
        "far/exact_match",
        "grad_max",
        "grad_min",
        "lossy",
    ]
    assert trends.families(names) == {
        "loss": names[:3],
        "exact_match": names[3:5],
        "grad": names[5:7],
        "lossy": ["lossy"],
    }


def test_a_choice_has_one_set_of_colours_and_no_legend_covers_a_curve(tmp_path):
    traits = {"w": {"kind": "choice", "choices": [8, 16, 32, 512]}} | odd_runs.CHOICES
    data = subject_of(made_up.run(tmp_path / "run", [12] * 6, {"traits": traits}, metrics=["a_1", "a_2"]))
    with style.styled():
        figures = [trends.risk_and_traits(data), trees.genealogy(data, data.quantity("trait_w"))]
        keys = []
        for figure in (*figures, selection.diagnostics(data), trends.metrics(data)):
            figure.draw_without_rendering()
            for legend in filter(None, (axes.get_legend() for axes in figure.axes)):
                box = legend.get_window_extent()
                assert not any(box.overlaps(axes.get_window_extent()) for axes in figure.axes)
                assert all(figure.bbox.contains(*corner) for corner in box.get_points())
                if " 32" in (names := [text.get_text() for text in legend.texts]):
                    keys.append(
                        dict(zip(names, (one.get_facecolor() for one in legend.legend_handles), strict=True))
                    )
    assert len(keys) == 2 and keys[0] == keys[1]


@pytest.mark.parametrize(("low", "high"), [(1e-3, 1.0001e-3), (0.5, 0.9), (2e-5, 7e-4), (1e-9, 1e3)])
def test_the_labels_of_a_log_axis_differ_and_say_where_they_are(low, high):
    with style.styled():
        _, (axes,) = style.panels(1)
        axes.set_ylim(low, high)
        style.log_scale(axes)
        labels = [float(label.get_text()) for label in axes.get_yticklabels()]
    assert len(labels) > 1 and labels == pytest.approx(axes.get_yticks(), rel=1e-9)


def test_long_names_stay_distinct():
    names = [f"a-very-long-start-{middle}-and-a-very-long-end" for middle in ("one", "two")] + [
        "b" * 40,
        "b" * 41,
    ]
    assert len(set(style.distinct(names, 14))) == 4 and "two" in style.distinct(names, 14)[1]
