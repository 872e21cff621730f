"""The live page never shows one thing under the name of another."""

import re
import shutil
import signal

import pyarrow as pa
import pytest
from playwright.sync_api import expect

import evo
from evo.storage import individuals
from tests import support
from tests.evo.genealogy import made_up, naive
from tests.evoctl import odd_runs
from tests.evoctl.report import random_runs, test_findings

pytestmark = pytest.mark.slow
expect.set_options(timeout=120_000)


def shows(page, name, count):
    expect(page.locator("#run option:checked")).to_have_text(name)
    expect(page.locator("#tree [data-id]:visible")).to_have_count(count)
    expect(page).to_have_title(re.compile(f"^{name} "))


def id_of(run):
    return evo.open_genealogy(run).record.id


class Growing:
    """A run that gains generations when the test says so."""

    def __init__(self, path, sizes, first):
        config = made_up.configured(sizes)
        self.path, self.rows = path, made_up.table(config, sizes)
        made_up.write(path, config, self.rows.slice(0, sum(sizes[: first + 1])))

    def grow(self, last):
        born = self.rows["generation"].to_numpy()
        for first in range(0, last + 1, individuals.BLOCK):
            start, end = born.searchsorted([first, min(first + individuals.BLOCK, last + 1)])
            (draft := self.path / "draft").write_bytes(
                individuals.encoded(self.rows.slice(start, end - start))
            )
            draft.replace(self.path / individuals.block_name(first))
        return self.rows.slice(0, end).to_pylist()


def test_the_address_holds_the_run_the_individual_and_the_view(page, serving, tmp_path):
    one, two = made_up.run(tmp_path / "one", [3] * 4), made_up.run(tmp_path / "two é%", [5] * 4)
    url = serving(one, two)
    page.goto(url)
    shows(page, "one", 12)
    page.select_option("#run", label="two é%")
    shows(page, "two é%", 20)
    page.click("#tree [data-id='7']")
    expect(page.locator("#chosen")).to_have_text("Individual 7")
    page.select_option("#column", "fitness")
    expect(page.locator("#curves")).to_contain_text("fitness")
    page.reload()
    shows(page, "two é%", 20)
    expect(page.locator("#chosen")).to_have_text("Individual 7")
    expect(page.locator("#column")).to_have_value("fitness")
    page.go_back()
    expect(page.locator("#column")).to_have_value("trait_alpha")
    page.go_back()
    expect(page.locator("#chosen")).to_contain_text("Best")
    page.go_back()
    shows(page, "one", 12)

    for link, name, count in ((id_of(two), "two é%", 20), ("one", "one", 12), ("two é%", "two é%", 20)):
        page.goto(f"{url}/#{link}")
        shows(page, name, count)
    for link, problem in (
        ("three", "no run three"),
        ("one?individual=99", "no individual 99"),
        ("one?last=x", "not allowed"),
    ):
        page.goto(f"{url}/#{link}")
        expect(page.locator("#problem")).to_contain_text(problem)
        expect(page.locator("main")).to_be_hidden()
    page.click("#problem a")
    shows(page, "one", 12)


def test_another_run_behind_the_same_server_or_folder(page, serving, tmp_path):
    old, other = made_up.run(tmp_path / "old", [3] * 4), made_up.run(tmp_path / "other", [5] * 4)
    port = support.free_port()
    page.goto(serving(old, "--port", port))
    shows(page, "old", 12)
    shutil.rmtree(old)
    expect(page.locator("main")).to_be_hidden()
    made_up.run(old, [2] * 3)
    shows(page, "old", 6)
    serving.processes[0].kill()
    serving.processes[0].wait()
    serving(other, "--port", port)
    expect(page.locator("#problem")).to_contain_text(f"no run {id_of(old)}")
    expect(page.locator("main")).to_be_hidden()
    expect(page.locator("#run option:checked")).to_have_text("Choose a run")
    page.select_option("#run", label="other")
    shows(page, "other", 20)


def test_a_copy_its_original_and_a_redis_server_are_served_together(page, serving, tmp_path, redis_url):
    original = Growing(tmp_path / "original", [3] * 6, first=1)
    copy = shutil.copytree(original.path, tmp_path / "copy")
    original.grow(5)
    made_up.publish(made_up.run(tmp_path / "remote", [4] * 2), redis_url)
    made_up.publish(original.path, redis_url)
    page.goto(serving(original.path, copy, "--redis", redis_url))
    expect(page.locator("#run option")).to_have_text(["original", "copy", "remote"])
    for name, count in (("copy", 6), ("remote", 8), ("original", 18)):
        page.select_option("#run", label=name)
        shows(page, name, count)


def test_a_mistyped_id_stops_nothing_and_a_hung_server_is_noticed(page, serving, tmp_path):
    run = Growing(tmp_path / "run", [4] * 30, first=1)
    page.goto(serving(run.path))
    shows(page, "run", 8)
    page.fill("#wanted", "12x")
    page.press("#wanted", "Enter")
    expect(page.locator("#problem")).to_contain_text("12x")
    best = naive.best(run.grow(29))
    assert best >= 8
    expect(page.locator("#chosen")).to_have_text(f"Best: {best}")
    serving.processes[0].send_signal(signal.SIGSTOP)
    expect(page.locator("#problem")).to_contain_text("does not answer")
    expect(page.locator("#state")).to_have_text("unknown")
    serving.processes[0].send_signal(signal.SIGCONT)
    expect(page.locator("#problem")).not_to_contain_text("does not answer")
    expect(page.locator("#progress")).to_have_text("generation 29 of 29")


def test_a_long_run_goes_to_the_chosen_and_its_slider_stays_in_the_hand(page, serving, tmp_path):
    run = Growing(tmp_path / "run", [2] * 1001, first=900)
    page.goto(serving(run.path))
    page.fill("#wanted", "900")
    page.press("#wanted", "Enter")
    expect(page.locator("#tree [data-id='900']")).to_be_visible()
    line = [str(i) for i in naive.line(run.rows.to_pylist(), 900)]
    for count in (200, 400):
        expect(page.locator("#ancestry button")).to_have_count(count)
        page.click("#earlier")
    expect(page.locator("#ancestry button")).to_have_text(line)
    page.locator("#ancestry button").nth(300).click()
    expect(page.locator("#ancestry button")).to_have_count(151)
    assert page.evaluate("document.querySelector('#ancestry').parentElement.scrollTop") == 0
    expect(page.locator(f"#tree [data-id='{line[300]}']")).to_be_visible()

    box = page.locator("#last").bounding_box()
    page.mouse.move(box["x"] + 0.2 * box["width"], y := box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.7 * box["width"], y)
    held = page.input_value("#last")
    run.grow(1000)
    expect(page.locator("#drawn")).to_contain_text("of 1000")
    assert page.input_value("#last") == held and int(held) > 500
    page.mouse.up()
    expect(page.locator("#drawn")).to_contain_text(f"to {held} of")


def test_it_says_who_is_not_drawn_and_draws_the_chosen(page, serving, tmp_path):
    page.goto(serving(made_up.run(tmp_path / "wide", [600] * 3)))
    expect(page.locator("#drawn")).to_contain_text("250 of a generation's 600")
    drawn = page.eval_on_selector_all("#tree [data-id]", "marks => marks.map(mark => +mark.dataset.id)")
    page.fill("#wanted", missing := str(max(set(range(1800)) - set(drawn))))
    page.press("#wanted", "Enter")
    expect(page.locator(f"#tree [data-id='{missing}']")).to_be_attached()


def test_odd_runs_on_a_phone(page, serving, tmp_path):
    page.set_viewport_size({"width": 375, "height": 667})
    maximised = odd_runs.maximised(tmp_path)
    page.goto(serving(odd_runs.diverged(tmp_path), maximised, odd_runs.forked(tmp_path)))
    expect(page.locator("#tree .diverged")).to_have_count(24)
    expect(page.locator("#findings")).to_contain_text("24 of 156")
    page.click("#tree [data-id='60']")
    expect(page.locator("#chosen")).to_have_text("Individual 60")
    expect(page.locator("#panel")).to_be_in_viewport(ratio=0.9)
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    page.select_option("#run", label="maximised")
    highest = max(row["metric_loss"] for row in support.genealogy(maximised))
    expect(page.locator("#details tr").nth(2)).to_have_text(f"loss{highest:.5g}")
    page.select_option("#run", label="forked")
    expect(page.locator("#findings")).to_contain_text("selection.strength = 0.0 (was 20.0)")
    expect(page.locator("#tree .turn")).to_have_count(1)


def test_donors_islands_and_the_front_are_drawn(page, serving, tmp_path):
    run = odd_runs.bred(tmp_path)
    rows, front = support.genealogy(run), evo.open_genealogy(run).snapshot().front["id"].to_pylist()
    page.goto(serving(run))
    shows(page, "run", 90)
    expect(page.locator("#tree .shore")).to_have_count(1)
    assert page.get_attribute("#tree .donation", "d").count("M") == sum(len(r["donor_ids"]) for r in rows)
    places = "dots => dots.map(dot => [Number(dot.dataset.id), dot.getBoundingClientRect().y])"
    height = dict(page.eval_on_selector_all("#tree [data-id]", places))
    lower, upper = ([height[r["id"]] for r in rows if r["island"] == island] for island in (0, 1))
    assert max(upper) < min(lower)
    expect(page.locator("#fronts circle.front")).to_have_count(len(front))
    page.locator("#fronts circle.front").last.dispatch_event("click")
    expect(page).to_have_url(re.compile(rf"={front[-1]}\b"))
    child = next(row for row in reversed(rows) if row["donor_ids"])
    for table in ("#details", "#ancestry"):
        page.click(f"#tree [data-id='{child['id']}']")
        expect(page.locator("#chosen")).to_have_text(f"Individual {child['id']}")
        page.locator(f"{table} .donor").first.click()
        expect(page.locator("#chosen")).to_have_text(f"Individual {child['donor_ids'][0]}")


def with_column(table, name, values):
    return table.set_column(table.column_names.index(name), name, pa.array(values))


def test_a_crowded_pareto_run_on_a_phone(page, serving, tmp_path):
    names, sizes = ["a", "b", "c", "d"], [60] * 20
    selection = {"scheme": "pareto", "objectives": dict.fromkeys(names, "min"), "risk": "a"}
    traits = random_runs.TRAITS | {"lr": {"kind": "log", "low": 4.259e-5, "high": 4.2591e-5}}
    config = made_up.configured(sizes, selection=selection, reproduction={"parents": 2}, traits=traits)
    table = made_up.table(config, sizes, metrics=[*names, *(f"other{n}" for n in range(20))])
    table = with_column(table, "metric_b", -table["metric_a"].to_numpy())  # So nobody is dominated.
    table = with_column(table, "donor_ids", [[i - 60] * (i >= 60) for i in range(1200)])
    page.set_viewport_size({"width": 375, "height": 667})
    page.goto(f"{serving(made_up.write(tmp_path / 'run', config, table))}/#run?column=trait_lr")
    expect(page.locator("#fronts svg")).to_have_count(3)
    links = page.get_attribute("#tree .donation", "d").count("M")
    expect(page.locator("#drawn")).to_contain_text(f"{links} of the 1,140 such links")
    dots = page.locator("#fronts svg").first.locator(".front")
    expect(page.locator("#fronts")).to_contain_text(
        f"{dots.count():,} of the 1,200 models on the front are drawn"
    )

    dots.last.scroll_into_view_if_needed()
    place, chosen = dots.last.bounding_box(), dots.last.get_attribute("data-id")
    dots.last.click()
    expect(page.locator("#marked")).to_contain_text(f"Individual {chosen}, in the blue ring, is on the front")
    ring = page.locator(f"#fronts .chosen[data-id='{chosen}']").first.bounding_box()
    assert ring["y"] + ring["height"] / 2 == pytest.approx(place["y"] + place["height"] / 2, abs=2)

    assert "4.259e-5" in page.inner_text("#ancestry")
    for axis in (*page.locator("#curves svg").all(), *page.locator("#fronts svg").all()):
        labels = axis.locator(".level").all_text_contents()
        assert len(set(labels)) == len(labels) > 1
    cut = """() => [...document.querySelectorAll('td, svg text')].filter(one => {
        const [own, frame] = [one, one.closest('section')].map(part => part.getBoundingClientRect());
        const isBelow = own.bottom > frame.bottom && !one.closest('.scrolling');
        return own.left < frame.left || own.right > frame.right || isBelow;
    }).map(one => one.textContent)"""
    assert page.evaluate(cut) == []


def test_a_deleted_run_is_not_taken_for_another_of_its_name(page, serving, tmp_path):
    first, second = (
        made_up.run(tmp_path / "exp1/seed0", [3] * 2),
        made_up.run(tmp_path / "exp2/seed0", [5] * 2),
    )
    page.goto(serving(first, second))
    expect(page.locator("#run option")).to_have_text(["exp1/seed0", "exp2/seed0"])
    shows(page, "exp1/seed0", 6)
    shutil.rmtree(first)
    expect(page.locator("#problem")).to_contain_text("There is no run")
    expect(page.locator("main")).to_be_hidden()
    made_up.run(first, [2] * 2)
    shows(page, "exp1/seed0", 4)
    expect(page.locator("#problem")).to_contain_text("exp1/seed0 has been made anew")


def test_a_redis_that_hangs_or_is_down_is_named_and_blanks_nothing(page, serving, tmp_path, redis_server):
    remote = made_up.publish(made_up.run(tmp_path / "remote", [4] * 2), redis_server.url)
    url = serving(made_up.run(tmp_path / "local", [3] * 2), "--redis", redis_server.url)
    redis_server.process.send_signal(signal.SIGSTOP)
    page.goto(url)
    shows(page, "local", 6)
    expect(page.locator("#problem")).to_contain_text("Redis")
    redis_server.kill()
    page.goto(f"{url}/#{id_of(remote)}")
    expect(page.locator("main")).to_be_hidden()
    expect(page.locator("#problem")).to_contain_text(f"Redis at {redis_server.url} cannot be read")
    assert "There is no run" not in page.inner_text("#problem")


def test_the_page_follows_a_change_of_settings_and_a_restored_folder(page, serving, evolved, tmp_path):
    run = evolved(**{"task.by_hand": True, "stopping.target": 1e9, "selection.strength": 50})
    backup = shutil.copytree(run, tmp_path / "backup")
    page.goto(serving(run))
    expect(page.locator("#progress")).to_have_text("generation 0 of 5, at its target")
    fitness = page.locator("#details tr", has_text="fitness")
    expect(fitness).not_to_have_text("fitness1")
    evo.amend(run, overrides={"selection.strength": 0, "stopping.target": None})
    expect(fitness).to_have_text("fitness1")
    evo.evolve(run)
    page.click("#tree [data-id='30']")
    expect(page.locator("#chosen")).to_have_text("Individual 30")
    shutil.copytree(backup, run, dirs_exist_ok=True)
    expect(page.locator("#problem")).to_contain_text("no individual 30")
    expect(page.locator("main")).to_be_hidden()
    page.click("#problem a")
    shows(page, "run", 6)


def test_the_ancestry_keeps_its_place_for_a_new_best_and_marks_copies(page, serving, tmp_path):
    run = Growing(tmp_path / "run", [2] * 99, first=60)
    run.rows = made_up.with_risks(run.rows, {120: -1, 196: -2})
    run.grow(60)
    record = test_findings.with_settings(generations=3, population={"size": 4}, selection={"elites": 1})
    copied = made_up.write(tmp_path / "copied", record.config, random_runs.evolved(record, gain=-9)[0].table)
    page.goto(serving(run.path, copied))
    expect(page.locator("#chosen")).to_have_text("Best: 120")
    page.evaluate("document.querySelector('.scrolling').scrollTop = 500")
    place = page.locator("#ancestry tr[data-generation='35']").bounding_box()
    run.grow(98)
    expect(page.locator("#chosen")).to_have_text("Best: 196")
    assert page.locator("#ancestry tr[data-generation='35']").bounding_box()["y"] == pytest.approx(
        place["y"], abs=1
    )
    page.select_option("#run", label="copied")
    expect(page.locator("#ancestry td", has_text="(copy)")).to_have_count(3)
    expect(page.locator("#details")).to_contain_text("an unchanged copy of its parent")


def test_the_reference_is_short_and_its_contents_lead_to_each_route(page, serving, tmp_path):
    page.goto(f"{serving(made_up.run(tmp_path / 'run', [2]))}/docs")
    assert page.evaluate("document.documentElement.scrollHeight") < 3000
    assert page.locator("nav a").count() == page.locator("section").count()
    page.click("nav a:text-is('PUT /ecologies/{name}')")
    expect(page.locator("pre", has_text="text/csv")).to_be_in_viewport()
