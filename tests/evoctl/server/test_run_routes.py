import asyncio
import re
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
from fastapi.testclient import TestClient
from playwright.sync_api import expect

import evo
from evo.errors import StoreUnreachable
from evo.storage import individuals
from evo.strict_json import strict
from evoctl.server import runs as offered
from evoctl.server import turns
from evoctl.server.app import create_app
from evoctl.server.run_routes import run_router
from evoctl.server.runs import Runs, Sizes
from tests import support
from tests.evo.genealogy import made_up, naive
from tests.evoctl import browsing

expect.set_options(timeout=120_000)


def client_of(runs):
    app = create_app(ecologies={}, token=None, routers=[run_router(runs)])
    return TestClient(app, base_url="http://127.0.0.1")


@pytest.mark.parametrize("store", ["folder", "redis"])
def test_the_routes_give_what_python_gives(tmp_path, redis_url, store):
    run = made_up.publish(made_up.run(tmp_path / "run", [4] * 30, broken=0.1), redis_url)
    genealogy = evo.open_genealogy(run)
    client = client_of(Runs([genealogy]) if store == "folder" else Runs([], redis_url))
    for path, answer in {
        "": genealogy.status(),
        "?after=50": genealogy.status(),
        "/best": genealogy.best(),
        "/individuals?where=alpha>0.5&limit=3": genealogy.individuals("alpha>0.5", limit=3).to_pylist(),
        "/individuals/7": genealogy.individual(7),
        "/individuals/best/ancestors": genealogy.ancestors("best"),
        "/individuals/99/ancestors?limit=2": genealogy.ancestors(99)[:2],
        "/individuals/3/descendants": genealogy.descendants(3),
        "/mrca": genealogy.mrca(),
        "/mrca?id=0&id=1": None,
        "/founders": {"fixation": genealogy.fixation(), "shares": genealogy.founder_shares().to_pylist()},
        "/stats": {"summary": genealogy.summary(), "rows": genealogy.statistics().to_pylist()},
        "/tree?fold=true": genealogy.tree(fold=True).to_pylist(),
    }.items():
        assert client.get(f"/runs/run{path}").json() == strict(answer), path
    assert len(client.get(f"/runs/{genealogy.record.id}/tree?format=csv&all=true").text.splitlines()) == 121
    assert client.get("/runs").json() == [genealogy.status()]
    assert "/runs/{run}/mrca" in client.get("/docs").text
    refusals = {"other": 404, "run/individuals/120": 400, "run/view?column=id": 400, "run/tree?format=x": 400}
    assert {path: client.get(f"/runs/{path}").status_code for path in refusals} == refusals


def test_runs_of_one_name_go_by_id_and_a_deleted_one_hides_no_other(tmp_path):
    twins = [evo.open_genealogy(made_up.run(tmp_path / side / "twin", [2])) for side in "ab"]
    client, kept = client_of(Runs(twins)), twins[1].record.id
    assert kept in client.get("/runs/twin").json()["detail"]
    (tmp_path / "a").rename(tmp_path / "moved")
    assert client.get("/runs/twin").json()["id"] == kept


def test_clients_that_ask_at_once_share_one_look_at_the_run(tmp_path, monkeypatch):
    genealogy, looks = evo.open_genealogy(made_up.run(tmp_path / "run", [10] * 3)), []
    sizes, size = Sizes(Runs([genealogy])), genealogy.size
    monkeypatch.setattr(genealogy, "size", lambda: looks.append(None) or size())

    async def asking():
        for turn in (1, 2):
            leaving, *staying = (asyncio.create_task(sizes.of("run")) for _ in range(50))
            await asyncio.sleep(0)
            leaving.cancel()
            assert {sized.individuals for sized in await asyncio.gather(*staying)} == {30}
            assert len(looks) == turn

    with ThreadPoolExecutor(1) as thread:  # The browser's tests keep a loop running in this one.
        thread.submit(asyncio.run, asking()).result()


def test_long_answers_take_turns_and_short_ones_do_not_wait(tmp_path, monkeypatch):
    genealogy = evo.open_genealogy(made_up.run(tmp_path / "run", [100] * 30))
    expected = strict({"summary": genealogy.summary(), "rows": genealogy.statistics().to_pylist()})
    released, analysis = threading.Event(), genealogy.analysis
    monkeypatch.setattr(genealogy, "analysis", lambda: released.wait() and analysis())
    with client_of(Runs([genealogy])) as client, ThreadPoolExecutor(50) as threads:
        asked = [threads.submit(client.get, "/runs/run/stats") for _ in range(50)]
        try:
            support.until(lambda: sum(future.done() for future in asked) == 50 - turns.AT_ONCE)
            for path in ("", "/best", "/individuals/5/ancestors", "/mrca"):
                assert client.get(f"/runs/run{path}").status_code == 200
        finally:
            released.set()
        answers = [future.result() for future in asked]
        assert [a.json() for a in answers if a.status_code == 200] == [expected] * turns.AT_ONCE
        assert {(a.status_code, a.headers["Retry-After"]) for a in answers if a.is_error} == {(429, "5")}
        for _ in range(turns.AT_ONCE + 1):  # A refusal gives its place back too.
            assert client.get("/runs/run/individuals/x/descendants").status_code == 400
        assert client.get("/runs/run/stats").json() == expected


@pytest.mark.parametrize("store", ["folder", "redis"])
@pytest.mark.slow
def test_the_page_follows_a_live_run(page, serving, tmp_path, redis_url, store):
    run = evo.create(support.tiny(**{"generations": 2, "task.switches": str(tmp_path)}), tmp_path / "live")
    page.goto(serving(run) if store == "folder" else serving("--redis", redis_url))
    expect(page.locator("#progress")).to_have_text(re.compile("no (individuals|runs) yet", re.IGNORECASE))
    evo.evolve(run, redis=redis_url)
    (hold := tmp_path / "hold").touch()
    with ThreadPoolExecutor() as threads:
        evolving = threads.submit(evo.evolve, run, generations=8, redis=redis_url)
        try:
            expect(page.locator("#state")).to_have_text("running")
            expect(page.locator("#progress")).to_have_text("generation 2 of 8")
            expect(page.locator("#tree [data-id]")).to_have_count(18)
            page.click("#tree [data-id='15']")
            expect(page.locator("#chosen")).to_have_text("Individual 15")
        finally:
            hold.unlink()
    assert evolving.result() == "finished"
    expect(page.locator("#state")).to_have_text("finished")
    expect(page.locator("#tree [data-id]")).to_have_count(54)

    rows = support.genealogy(run)
    assert page.locator("#ancestry td:first-child").all_inner_texts() == list(map(str, naive.line(rows, 15)))
    details = dict(line.split("\t") for line in page.locator("#details tr").all_inner_texts())
    assert float(details["alpha"]) == pytest.approx(rows[15]["trait_alpha"], rel=1e-4)
    assert float(details["loss"]) == pytest.approx(rows[15]["metric_loss"], rel=1e-4)
    page.click("#best")
    expect(page.locator("#chosen")).to_have_text(f"Best: {naive.best(rows)}")


@pytest.mark.slow
def test_the_page_keeps_names_as_text_and_scrolls_a_long_run(page, serving, tmp_path):
    runs = browsing.awkward_run(tmp_path), made_up.run(tmp_path / "long", [1] * 20_001)
    url = serving(*runs, env={"EVO_TOKEN": "secret"})
    assert page.request.get(f"{url}/runs").status == 401
    page.goto(f"{url}/?token=secret")
    expect(page.locator("#ancestry th").nth(3)).to_have_text(browsing.TRAIT)
    assert page.locator("#run option").all_inner_texts() == [browsing.RUN, "long"]
    assert {browsing.TRAIT, browsing.METRIC} <= set(page.locator("#details td").all_inner_texts())
    assert browsing.TRAIT in page.inner_text("#findings") and browsing.TRAIT in page.inner_text("#curves")
    for column, text in (("trait_kind", browsing.CHOICES[0]), ("partition", browsing.WORLDS[2])):
        page.select_option("#column", column)
        expect(page.locator("#key")).to_contain_text(text)
    assert page.locator("i:not(#key > :empty)").count() == 0
    assert page.request.get(f"{url}/ecologies/{quote(browsing.RUN)}").json()["worlds"] == browsing.WORLDS

    page.select_option("#run", label="long")
    expect(page.locator("#tree [data-id='20000']")).to_be_attached()
    page.fill("#last", "1000")
    page.click("#tree [data-id='990']")
    expect(page.locator("#earlier")).to_contain_text("791 more")
    page.fill("#wanted", "20001")
    page.press("#wanted", "Enter")
    expect(page.locator("#problem")).to_contain_text("from 0 to 20000")


def test_a_store_that_does_not_answer_hides_no_other_run(evolved, monkeypatch):
    sound, lost = (evo.open_genealogy(evolved(name, generations=0)) for name in ("sound", "lost"))
    app = create_app(ecologies={}, token=None, routers=[run_router(Runs([sound, lost]))])

    def unreachable(*given):
        raise StoreUnreachable("the bucket has not answered")

    for name in ("status", "reopened", "best"):
        monkeypatch.setattr(lost, name, unreachable)
    with TestClient(app, base_url="http://127.0.0.1") as client:
        assert "sound" in (listed := client.get("/runs").text) and '"lost"' not in listed
        answer = client.get(f"/runs/{lost.record.id}/best")
    assert (answer.status_code, answer.json()) == (503, {"detail": "the bucket has not answered"})


def test_a_bad_parameter_is_refused_like_any_bad_input(tmp_path):
    client = client_of(Runs([evo.open_genealogy(made_up.run(tmp_path / "run", [2]))]))
    for path in ("?after=x", "/individuals?limit=-1", "/individuals?descending=perhaps", "/tree?format=x"):
        answer = client.get(f"/runs/run{path}")
        assert answer.status_code == 400 and re.search(r"\?(\w+)", path)[1] in answer.json()["detail"], path
    assert "422" not in client.get("/openapi.json").text


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL], ids=["hung", "down"])
def test_a_redis_that_does_not_answer_is_named_and_hides_no_folder(
    tmp_path, redis_server, monkeypatch, fault
):
    made_up.publish(made_up.run(tmp_path / "remote", [2]), redis_server.url)
    client = client_of(Runs([evo.open_genealogy(made_up.run(tmp_path / "local", [2]))], redis_server.url))
    _, remote = client.get("/runs").json()
    assert client.get("/runs/remote").is_success
    monkeypatch.setattr(offered, "PATIENCE_SECONDS", 0.2)
    redis_server.process.send_signal(fault)
    listed = client.get("/runs")
    assert [run["name"] for run in listed.json()] == ["local"] and "Redis" in listed.headers[
        "Evo-Unreachable"
    ]
    assert client.get("/runs/local/best").is_success
    for name in ("remote", *[remote["id"]] * (fault == signal.SIGKILL)):
        answer = client.get(f"/runs/{name}")
        assert answer.status_code == 503 and "Redis" in answer.json()["detail"]


def test_a_copy_keeps_its_key_when_its_original_is_deleted(tmp_path):
    original = made_up.run(tmp_path / "a" / "x" / "run", [2])
    copy = shutil.copytree(original, tmp_path / "b" / "x" / "run")
    client = client_of(Runs([evo.open_genealogy(run) for run in (original, copy)]))
    first, second = client.get("/runs").json()
    assert [first["label"], second["label"]] == ["a/x/run", "b/x/run"]
    shutil.rmtree(original)
    assert client.get("/runs").json() == [second] and client.get(f"/runs/{first['key']}").status_code == 404


def test_a_restored_folder_is_answered_for_anew_even_at_the_same_size(tmp_path):
    run = made_up.run(tmp_path / "run", [4] * 3)
    client, config = client_of(Runs([evo.open_genealogy(run)])), made_up.configured([4] * 3)
    paths = ["/runs/run/stats", "/runs/run/view", "/runs/run/view/standing", "/runs/run/individuals"]
    before = [client.get(path).json() for path in paths]
    (run / individuals.block_name(0)).write_bytes(individuals.encoded(made_up.table(config, [4] * 3, seed=1)))
    fresh = client_of(Runs([evo.open_genealogy(run)]))
    for path, old in zip(paths, before, strict=True):
        assert old != client.get(path).json() == fresh.get(path).json()
