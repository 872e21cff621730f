"""The server's guards and limits."""

import http.client
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from fastapi import APIRouter
from fastapi.testclient import TestClient

from ecology import InputError, query, save
from ecology.documents import to_document
from ecology.queries import QUERIES, simplicity
from evoctl.server.app import create_app, serve
from evoctl.server.ecology_routes import LONG_AT_ONCE, MAX_UPLOADS
from evoctl.server.guards import MAX_BODY_BYTES
from tests import support
from tests.ecology.literal import plain

SMALL, LONG = plain(0, 3), plain(0, 16, tokens=30)
PAGE = {"Accept": "text/html"}


def client(token=None):
    extra = APIRouter()

    @extra.get("/extra")
    def extra_route(bad: bool = False):
        """Tags such as <script> stay text."""
        if bad:
            raise InputError("No such run.")
        return "reached"

    ecologies = {"small": SMALL, "long": LONG, "wide": plain(0, 18, contexts=100, tokens=100)}
    return TestClient(
        create_app(ecologies=ecologies, token=token, routers=[extra]), base_url="http://127.0.0.1:1"
    )


def test_the_token_guards_every_route():
    guarded = client("s3cret")
    for path in ("/", "/extra", "/ecologies", "/docs", "/openapi.json", "/nowhere"):
        assert guarded.get(path).status_code == 401
    for wrong in ({"Authorization": "Bearer s3cre"}, {"Authorization": "s3cret"}, {"Cookie": "token=s3cret"}):
        assert guarded.get("/extra", headers=wrong).status_code == 401
    assert guarded.get("/extra?token=other").status_code == 401
    assert (
        guarded.get("/extra", headers={"Authorization": "Bearer s3cret", "Host": "lab"}).json() == "reached"
    )


def test_a_browser_gives_the_token_once():
    browser = client("s3cret")
    first = browser.get("/extra?bad=0&token=s3cret", headers=PAGE)
    assert (first.json(), str(first.url)) == ("reached", "http://127.0.0.1:1/extra?bad=0")
    cookie = first.history[0].headers["set-cookie"]
    assert "HttpOnly" in cookie
    assert "s3cret" not in cookie
    ask = "/ecologies/small/summary"
    assert browser.post(ask, headers={"Origin": "http://127.0.0.1:1"}).status_code == 200
    assert browser.post(ask, headers={"Origin": "http://127.0.0.1:2"}).status_code == 403
    moved = browser.get("http://127.0.0.1:1//elsewhere?token=s3cret", headers=PAGE, follow_redirects=False)
    assert moved.headers["location"] == "/elsewhere"


def test_without_a_token_only_this_machine_is_answered():
    local = client()
    for host in ("localhost", "LOCALHOST:80", "127.0.0.1:9", "[::1]:9", "[::1]"):
        assert local.get("/extra", headers={"Host": host}).status_code == 200
    for host in ("lab.invalid", "localhost.invalid:1", "127.0.0.1.invalid", ""):
        assert local.get("/extra", headers={"Host": host}).status_code == 403
    for origin in ("http://lab.invalid", "null"):
        assert local.post("/ecologies/small/summary", headers={"Origin": origin}).status_code == 403


@pytest.mark.parametrize(("host", "token"), [("0.0.0.0", None), ("::", None), ("", None), ("0.0.0.0", "")])
def test_other_addresses_need_a_token(host, token, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it tried to listen"))
    with pytest.raises(InputError, match="token"):
        serve(host=host, port=0, token=token, ecologies={})


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="Cannot listen"):
        serve(port=taken.getsockname()[1], token=None, ecologies={})


def test_bad_input_is_a_400_with_the_message():
    local = client()
    refused = local.get("/extra?bad=1")
    assert (refused.status_code, refused.json()) == (400, {"detail": "No such run."})
    for body, cause in {
        b'{"partition": "w0,w1"}': "leaves out 'w2'",
        b'{"partition": "\\ud800"}': "ud800",
        b'{"partition": "w0,w1,w2", "beta": NaN}': "beta is nan",
        b"[": "not valid JSON",
        b"[" * 100_000: "not valid JSON",
        b"[]": "Expected an object",
    }.items():
        refused = local.post("/ecologies/small/excess", content=body)
        assert refused.status_code == 400
        assert cause in refused.json()["detail"]


def test_uploads_come_and_go_within_their_limit(tmp_path):
    local, document = client(), to_document(SMALL)
    save(SMALL, tmp_path / "a.csv")
    as_table = {"content": (tmp_path / "a.csv").read_bytes(), "headers": {"Content-Type": "text/csv"}}
    assert local.put("/ecologies/0", **as_table).status_code == 201
    assert local.get("/ecologies/0").json() == document
    assert local.post("/ecologies/0/path").json() == query(SMALL, "path")
    statuses = [local.put(f"/ecologies/{i}", json=document).status_code for i in range(MAX_UPLOADS + 1)]
    assert statuses == [200, *[201] * (MAX_UPLOADS - 1), 409]
    assert [local.delete("/ecologies/0").status_code for _ in range(2)] == [204, 404]
    assert local.put("/ecologies/small", json=document).status_code == 409
    assert local.delete("/ecologies/small").status_code == 409
    assert local.put("/ecologies/new", json=document).status_code == 201
    assert local.get("/ecologies").json()[-1] == {
        "name": "new",
        "worlds": 3,
        "contexts": 2,
        "tokens": 3,
        "rescaled": 0,
    }


def test_small_requests_cannot_ask_for_much():
    local = client()
    sparse = "world,context,token,count\n" + "".join(f"{i},{i},{i},1\n" for i in range(200))
    refused = local.put("/ecologies/sparse", content=sparse, headers={"Content-Type": "text/csv"})
    assert "limit of 2,000,000 entries" in refused.json()["detail"]
    assert "1,000 worlds" in local.put("/ecologies/many", json=to_document(plain(0, 1001))).text
    wordy = to_document(SMALL) | {"worlds": ["a", "b", "c" * 101]}
    assert "100 characters" in local.put("/ecologies/wordy", json=wordy).text
    for name, arguments in (("path", {}), ("js", {"between": ["w0", "w1"], "resamples": 100_000})):
        refused = local.post(f"/ecologies/wide/{name}", json=arguments)
        assert refused.status_code == 413
        assert "units of work" in refused.json()["detail"]
    chunks = (b" " * 2**20 for _ in range(MAX_BODY_BYTES // 2**20 + 1))
    assert local.post("/ecologies/small/summary", content=chunks).status_code == 413


def test_a_path_is_only_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(SMALL, "file.json")
    local = client()
    assert local.post("/ecologies/file.json/summary").status_code == 404
    assert (
        local.post("/ecologies/small/gap-pairs", json={"other": str(tmp_path / "file.json")}).status_code
        == 404
    )
    asked = {"partition": "w0,w1,w2", "decoder": "file.json"}
    assert "valid list" in local.post("/ecologies/small/decoding-gap", json=asked).json()["detail"]


def test_long_queries_leave_room_for_small_ones(monkeypatch):
    started, finish = [], threading.Event()

    def held(self, ecology):
        started.append(ecology)
        return {"finished": finish.wait(120)}

    monkeypatch.setattr(simplicity.Path, "answer", held)
    with client() as local, ThreadPoolExecutor(LONG_AT_ONCE) as pool:
        try:
            running = [pool.submit(local.post, "/ecologies/long/path") for _ in range(LONG_AT_ONCE)]
            support.until(lambda: len(started) == LONG_AT_ONCE)
            assert local.post("/ecologies/long/path").status_code == 429
            assert local.post("/ecologies/long/summary").json() == query(LONG, "summary")
        finally:
            finish.set()
        assert all(each.result().json()["finished"] for each in running)
        assert local.post("/ecologies/long/path").status_code == 200


def test_a_long_query_is_answered_or_refused_like_any_other():
    local = client()
    assert local.post("/ecologies/long/optimum", json={"beta": 0.1}).json() == query(
        LONG, "optimum", beta=0.1
    )
    refused = local.post("/ecologies/wide/excess", json={"partition": "w0", "resamples": 10})
    assert (refused.status_code, "leaves out" in refused.text) == (400, True)


def test_the_docs_list_every_route_and_load_nothing():
    local = client()
    page, paths = local.get("/").text, local.get("/openapi.json").json()["paths"]
    for name, kind in QUERIES.items():
        body = paths[f"/ecologies/{{name}}/{name}"]["post"]["requestBody"]["content"]["application/json"]
        assert list(body["schema"]["properties"]) == list(kind.model_fields)
        assert "$ref" not in str(body)
        assert f"POST /ecologies/{{name}}/{name}<" in page
    assert "GET /extra" in page
    assert not re.search(r"<script|https?:|src=|@import", page)


@pytest.mark.slow
def test_a_real_server():
    program = (
        "import sys, time; from ecology.queries.simplicity import Path; from evoctl.server.app import serve; "
        "Path.answer = lambda *_: print('started', file=sys.stderr) or time.sleep(600); "
        "serve(port=0, token=None, ecologies={})"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program], env=support.environment(), stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url, port = re.search(r"(http://127\.0\.0\.1:(\d+))", server.stderr.readline()).groups()
            with httpx.Client(base_url=url, trust_env=False, timeout=120) as remote:
                remote.put("/ecologies/small", json=to_document(SMALL)).raise_for_status()
                remote.put("/ecologies/long", json=to_document(LONG)).raise_for_status()
                assert remote.post("/ecologies/small/kernel").json() == query(SMALL, "kernel")
            # The refusal comes before any of the body is sent.
            connection = http.client.HTTPConnection("127.0.0.1", int(port), timeout=120)
            connection.request("PUT", "/ecologies/large", headers={"Content-Length": MAX_BODY_BYTES + 1})
            assert connection.getresponse().status == 413
            connection.close()
            # An interrupt does not wait for a long query.
            connection.request("POST", "/ecologies/long/path")
            assert server.stderr.readline() == "started\n"
            server.send_signal(signal.SIGINT)
            assert (connection.getresponse().status, server.wait(120)) == (503, 0)
            assert "Traceback" not in server.stderr.read()
            connection.close()
        finally:
            server.kill()
