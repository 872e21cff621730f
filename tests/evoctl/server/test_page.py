"""The live page never shows one thing under the name of another."""

import re
import shutil
import signal

import pytest
from playwright.sync_api import expect

import evo
from evo.storage import individuals
from tests import support
from tests.evo.genealogy import made_up, naive
from tests.evoctl import odd_runs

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
    rows, front = support.genealogy(run), evo.open_genealogy(run).front()["id"].to_pylist()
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
