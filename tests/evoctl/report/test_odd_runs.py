"""What a browser shows of the report."""

import base64
import re
from xml.etree import ElementTree

import numpy as np
import pytest

import evo
from evo.locations import located
from evo.runs import export
from evo.runs.status import read_file
from evoctl.output import shown
from evoctl.report import style, trees, write_report
from evoctl.report.data import ReportData
from evoctl.report.findings import findings
from tests import language, own, support
from tests.evo.genealogy import made_up
from tests.evoctl import odd_runs
from tests.evoctl.report import random_runs, test_findings

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::RuntimeWarning")]


def opened(page, run):
    page.goto(write_report(run).as_uri())
    return page.inner_text("body")


def words_in(page, title):
    svg = base64.b64decode(page.get_attribute(f'img[alt="{title}"]', "src").partition(",")[2])
    return [text.text.strip() for text in ElementTree.fromstring(svg).findall(".//{*}text")]


def cells(page):
    return {row[0]: row[1:] for row in (line.split("\t") for line in page.locator("tr").all_inner_texts())}


def test_without_selection_all_is_drift_and_luck(page, tmp_path):
    run = odd_runs.neutral(tmp_path)
    text, risk = opened(page, run), evo.open_genealogy(run).summary()["risk"]
    assert "Selection was off, so alpha changed by no more than drift" in text
    assert "Selection was off, so what the choice of parents did to the risk is drift" in text
    assert f"+0 by selection (the Price term), {risk['selection']:+.3g} by the luck of the draw" in text
    assert not re.search("Selection (lowered|raised)", text)
    assert re.search(r"Its mean moved by \S+: \S+ by the choice of parents, \S+ by mutation", text)


def test_the_winners_lead_and_its_ancestors_ranks_are_those_of_the_table(page, tmp_path):
    traits = {"traits.lr": {"kind": "log", "low": 0.001, "high": 0.1}, "generations": 6}
    # Each generation beats the last and parents are drawn by chance, so the winner's line is long and mixed.
    members = """
    def build(self): return Plain.build(self).append(nn.BatchNorm1d(1))
    def evaluate(self, model, traits):
        return {"loss": Plain.evaluate(self, model, traits)["loss"] - 100 * model[-1].num_batches_tracked}
    """
    run = own.evolved(tmp_path, members, population={"size": 6}, selection={"strength": 0}, **traits)
    text, rows, line = opened(page, run), support.genealogy(run), evo.open_genealogy(run).ancestors("best")

    def peers(member):
        return sorted(row["risk"] for row in rows if row["generation"] == member["generation"])

    places = [1 + peers(member).index(member["risk"]) for member in line]
    assert len(line) > 2 and max(places) > 1
    assert f"by {shown(peers(line[0])[1] - line[0]['risk'])} in risk" in text
    assert f"founder {line[-1]['id']}. In their" in text
    assert f"{places[1:].count(1)} of {len(line) - 1} came first" in text
    ranks = [cells(page)[str(member["generation"])][-1] for member in line]
    assert ranks == [f"{place} of {len(peers(line[0]))}" for place in places]
    assert "ln lr against drift" in words_in(page, "Selection")
    for command in ("show", "ancestors", "descendants"):
        assert support.in_process("lineage", command, run) == support.in_process(
            "lineage", command, run, "best"
        )


def test_a_fork_says_what_it_changed_and_has_a_verdict_for_each_stretch(page, tmp_path):
    run = odd_runs.forked(tmp_path)
    text, genealogy = opened(page, run), evo.open_genealogy(run)
    assert "Forked from original at generation 10, with selection.strength = 0.0 (was 20.0)" in text
    assert "Generations 1 to 10: Selection lowered the risk" in text
    assert "Generations 11 to 20: Selection was off, so alpha" in text
    assert not re.search("Generations 11 to 20: Selection (lowered|raised)", text)
    assert all("fork" in words_in(page, title) for title in ("Risk and traits", "Genealogy", "Selection"))
    common = genealogy.mrca()
    assert f"id {common['id']}\ncommon ancestor of the last generation" in text
    founder = genealogy.ancestors("best")[-1]["id"]
    assert f"{founder} (the winner's founder)" in words_in(page, "Muller plot")


def test_diverged_models_are_counted_and_drawn_as_such(page, tmp_path):
    run = odd_runs.diverged(tmp_path)
    text, genealogy = opened(page, run), evo.open_genealogy(run)
    assert "24 of 156 individuals diverged" in text and "A cross is one that diverged" in text
    assert "some diverged" in words_in(page, "Risk and traits")
    data = ReportData(genealogy.table(), genealogy.record)
    with style.styled():
        dots, crosses = trees.genealogy(data, data.quantity("trait_alpha")).axes[0].collections
    assert (len(dots.get_offsets()), len(crosses.get_offsets())) == (132, 24)


def test_choices_have_shares_and_verdicts_and_a_log_trait_a_geometric_mean(page, tmp_path):
    run = odd_runs.choices(tmp_path)
    text, last = opened(page, run), support.genealogy(run)[-24:]
    assert 'Selection favoured kind = "fancy"' in text and re.search(r"flag[^\n]*\(p = ", text)
    table = cells(page)
    assert table["kind = fancy"][1] == f"{np.mean([row['trait_kind'] == 'fancy' for row in last]):.0%}"
    assert table["flag = true"][1] == f"{np.mean([row['trait_flag'] for row in last]):.0%}"
    assert table["lr (geometric)"][1] == f"{np.exp(np.mean([np.log(row['trait_lr']) for row in last])):.5g}"


def test_a_maximised_metric_has_its_own_name_and_sign(page, tmp_path):
    run = odd_runs.maximised(tmp_path)
    text, highest = opened(page, run), max(row["metric_loss"] for row in support.genealogy(run))
    assert f"{highest:.5g}\nhighest loss" in text and "lowest risk" not in text
    assert cells(page)["loss"][2] == f"{highest:.5g}" and "risk" not in words_in(page, "Risk and traits")


def test_long_partitions_are_spelt_out_and_a_run_without_traits_has_a_verdict(page, tmp_path):
    text = opened(page, odd_runs.many_worlds(tmp_path))
    assert all(partition in text for partition in odd_runs.partitions()) and "merge by chains" in text
    assert {"A: 2 classes", "B: 2 classes"} <= set(words_in(page, "Worlds told apart"))
    assert re.search("Selection lowered the risk by .* the luck of the draw", text)


def test_captions_have_no_band_that_is_not_drawn_and_a_phone_can_read_the_figures(page, tmp_path):
    page.set_viewport_size({"width": 375, "height": 700})
    text = opened(page, odd_runs.plain(tmp_path))
    assert not re.search("percentile|grey band|z tests", text)
    assert not [
        word for title in ("Risk and traits", "Selection") for word in words_in(page, title) if "%" in word
    ]
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert min(page.evaluate("[...document.images].map(image => image.width / image.naturalWidth)")) > 0.9


def test_a_report_removes_the_last_ones_figures_and_no_other_file(page, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "metrics.png").write_text("mine")
    write_report(odd_runs.many_worlds(tmp_path), out)
    assert (out / "ecology.png").exists()
    page.goto(write_report(odd_runs.plain(tmp_path), out).as_uri())
    assert not list(out.glob("ecology.*")) and (out / "metrics.png").read_text() == "mine"
    assert len(list(out.glob("*.svg"))) == page.locator("img").count()


def test_extending_a_study_brings_its_reports_up_to_date(page, tmp_path):
    config = support.write_config(
        tmp_path / "tiny.toml", support.tiny(generations=1, **{"task.by_hand": True})
    )
    study = "study", config, "--out", tmp_path / "study", "--seeds", 1, "--workers", 0
    support.in_process(*study)
    (run,) = (record.parent for record in tmp_path.glob("study/*/run.json"))
    report = write_report(run)
    support.in_process(*study, "--set", "generations=3")
    page.goto(report.as_uri())
    assert "3 of 3\ngenerations, finished" in page.inner_text("body")


def test_donors_islands_and_the_front_are_told_and_drawn(page, tmp_path):
    run = odd_runs.bred(tmp_path)
    text, genealogy = opened(page, run), evo.open_genealogy(run)
    founder, share = next(iter(genealogy.contributions().items()))
    assert f"the winner's weights are {100 * share:.3g}% from founder {founder}" in text
    assert "The run had 2 islands, with 4 migrants, between generations 3 and 6" in text
    models = set(genealogy.front()["weights_sha256"].to_pylist())
    assert f"the front of loss, size has {len(models)} models" in text
    assert "Dashed orange lines come from donors" in text
    assert {"loss (min)", "size (max)", "front"} <= set(words_in(page, "Pareto front"))
    plain = opened(page, odd_runs.neutral(tmp_path))
    assert not re.search("donor|island|front", plain)


def test_the_winners_answers_stand_beside_the_base_models_as_text(page, tmp_path, corpus):
    examples = [{"prompt": f"<i>{n}", "completion": " kani"} for n in range(10)]
    model = language.write_model(tmp_path / "model", corpus)
    settings = {"development.steps": 30, "evaluation.resample": True, "generations": 1}
    run = language.evolved(tmp_path / "run", model, examples=examples, **settings)
    assert "the winner is the best of the last" in opened(page, run)
    table = cells(page)
    assert table["prompt"] == ["expected", "the base model", "the winner"]
    answered = {prompt: row for prompt, row in table.items() if prompt.startswith("<i>")}
    assert len(answered) == 2 and not page.locator("i").count()
    for prompt, (expected, base, answer) in answered.items():
        assert expected == " kani" and base != answer
        assert prompt + answer == export.sample(run, "best", prompt, 4, 0, 0)


def test_a_winner_that_is_a_copy_of_a_founder_is_not_shown_as_trained(page, tmp_path):
    record = test_findings.with_settings(generations=5, population={"size": 4}, selection={"elites": 1})
    run, _ = random_runs.evolved(record, gain=-9)
    page.set_viewport_size({"width": 375, "height": 700})
    text = opened(page, made_up.write(tmp_path / "run", record.config, run.table))
    assert f"The winner is an unchanged copy of founder {run.line[0]}, and has not been trained" in text
    assert not re.search("schedule by which|its ancestors had", text) and text.count("(copy)") == 5
    assert "copied unchanged" in words_in(page, "Risk and traits")
    assert "winner's line" not in words_in(page, "Risk and traits")
    assert page.evaluate(
        "[...document.querySelectorAll('.table')].every(t => t.scrollWidth <= t.clientWidth)"
    )


def test_a_run_on_ray_in_a_bucket_ends_with_a_true_report(page, tmp_path, s3):
    config = support.write_config(
        tmp_path / "tiny.toml", support.tiny(generations=2, selection={"elites": 1})
    )
    support.evoctl("run", config, "--out", run := f"{s3.address()}/run", "--workers", 1)
    (tmp_path / "report.html").write_bytes(read_file(located(run) / "report" / "report.html"))
    page.goto((tmp_path / "report.html").as_uri())
    test_findings.check(snapshot := evo.open_genealogy(run).snapshot())
    said = findings(snapshot)
    assert page.locator("li").all_inner_texts()[: len(said)] == said
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 6
