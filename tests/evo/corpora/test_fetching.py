"""Fetching, from a server on loopback that is laid out as Project Gutenberg is."""

import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from ecology import InputError
from evo.corpora.downloads import fetch
from evo.corpora.prose import world_texts
from tests import support


def book(number):
    marker = "*** {} OF THE PROJECT GUTENBERG EBOOK A TITLE ***"
    lines = [
        "\ufeffA header",
        marker.format("START"),
        f"Le récit {number}",
        marker.format("END"),
        "A licence",
    ]
    return "\r\n".join(lines).encode()


class Library(BaseHTTPRequestHandler):
    def do_GET(self):
        number = int(re.fullmatch(r"/cache/epub/(\d+)/pg\1\.txt", self.path)[1])
        self.server.asked.append(number)
        status, body, length = self.server.faults.get(number, (200, book(number), None))
        self.send_response(status)
        self.send_header("Content-Length", str(length or len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Library) as server:
        server.asked, server.faults, server.url = [], {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_the_command_prints_a_folder_that_reads_as_a_corpus(site, tmp_path):
    done = support.evoctl("corpus", "fetch", "commedia", "--mirror", site.url)
    folder = tmp_path / "cache" / "evo-ecology" / "corpora" / "commedia"
    assert done.stdout == f"{folder}\n"
    assert "Downloading commedia/fr (ebook 22769)" in done.stderr and "Portuguese" in done.stderr
    texts = world_texts([folder], None, None)
    assert list(texts) == ["de", "en", "es", "fi", "fr", "it"]
    assert texts["fr"].split() == ["Le", "récit", "22768", "Le", "récit", "22769"]


def test_a_book_is_downloaded_once_and_no_file_is_overwritten(site, tmp_path):
    (fetch("alice", tmp_path / "mine", site.url) / "en.txt").write_text("edited")
    assert sorted(site.asked) == [11, 19778, 28371, 46569, 55456]
    assert (fetch("alice", tmp_path / "mine", site.url) / "en.txt").read_text() == "edited"
    assert (fetch("alice", tmp_path / "again", site.url) / "en.txt").read_bytes() == book(11)
    assert len(site.asked) == 5


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ((404, b"", None), "answered 404"),
        ((200, book(11), 5000), "broke off"),
        ((200, b"<!DOCTYPE html><html>Log in to reach Project Gutenberg", None), "login page"),
        ((200, b"", None), "did not give a Project Gutenberg text"),
        ((200, book(11), 2**40), "above the limit"),
    ],
)
def test_a_bad_answer_is_not_kept(site, tmp_path, fault, cause):
    site.faults[11] = fault
    with pytest.raises(InputError, match=cause):
        fetch("alice", tmp_path / "alice", site.url)
    assert not (tmp_path / "alice").exists()
    site.faults.clear()
    assert (fetch("alice", tmp_path / "alice", site.url) / "en.txt").read_bytes() == book(11)
    assert site.asked.count(19778) == 1


def test_offline_there_is_one_clear_message(site):
    site.shutdown()
    site.server_close()
    done = support.evoctl("corpus", "fetch", "alice", "--mirror", site.url, status=2)
    assert "offline" in done.stderr and done.stderr.count("\n") == 1 and not done.stdout


def test_wrong_arguments_are_named(site, tmp_path):
    with pytest.raises(InputError, match="there are alice, commedia, manifesto"):
        fetch("alise", None, site.url)
    with pytest.raises(InputError, match="http:// or https://"):
        fetch("alice", None, tmp_path.as_uri())
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot write"):
        fetch("manifesto", tmp_path / "file", site.url)
