"""What the providers really answer, from a server on loopback that is slow and answers so."""

import json
import re
import subprocess
import sys
import threading
import time
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

import evo
from evo.locations import located
from evo.storage.backends.bucket import provider
from evo.storage.backends.bucket.objects import Patient, Unanswered
from evo.storage.stores import open_bucket
from tests import support


class Handler(BaseHTTPRequestHandler):
    """As much of S3's, Google's and Azure's protocols as the tests need, and Google's exchange of tokens."""

    protocol_version = "HTTP/1.1"

    def answer(self):
        server, url = self.server, urlsplit(self.path)
        key, query = unquote(url.path), parse_qs(url.query, keep_blank_values=True)
        body, length = b"", int(self.headers.get("Content-Length", 0))
        while len(body) < length and (piece := self.rfile.read(min(2**16, length - len(body)))):
            body += piece
            time.sleep(len(piece) / server.bytes_per_second)
        if key == "/token":
            return self.send(200, json.dumps({"access_token": "exchanged", "expires_in": 3600}).encode())
        server.requests[self.command, key].append(time.monotonic())
        server.authorizations.append(self.headers.get("Authorization", ""))
        time.sleep(server.silent_seconds)
        if server.expired and server.expired in server.authorizations[-1]:
            return self.fail(400, "ExpiredToken")
        if self.command == "PUT" and server.failures:
            return self.fail(*server.failures.pop())
        if "list-type" in query:
            return self.send(200, b"<ListBucketResult></ListBucketResult>")
        if "delete" in query:
            return self.send(200, b"<DeleteResult><Deleted><Key>k</Key></Deleted></DeleteResult>")
        if "uploads" in query:
            return self.send(200, b"<Result><UploadId>1</UploadId></Result>")
        if "partNumber" in query:
            server.parts[int(query["partNumber"][0])] = body
            return self.send(200)
        if "uploadId" in query:
            server.objects[key] = b"".join(part for _, part in sorted(server.parts.items()))
            return self.send(200, b"<Result><ETag>1</ETag></Result>")
        if self.command == "PUT":
            server.objects[key] = body
            return self.send(200)
        if key not in server.objects:
            return self.fail(404, "NoSuchKey")
        return self.send(200, server.objects.pop(key) if self.command == "DELETE" else server.objects[key])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def fail(self, status, code):
        self.send(status, f"<Error><Code>{code}</Code></Error>".encode())

    def send(self, status, body=b""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": '"1"', "x-goog-generation": 1}
        for name, value in (headers | {"Last-Modified": self.date_time_string()}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A server, with credentials for it under each provider's variables."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.objects, server.parts, server.requests = {}, {}, defaultdict(list)
        server.failures, server.authorizations, server.expired = [], [], None
        server.bytes_per_second, server.silent_seconds = float("inf"), 0
        url = f"http://127.0.0.1:{server.server_port}"
        (tmp_path / "subject").write_text("a token of another provider")
        federated = {
            "type": "external_account",
            "audience": "tests",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"{url}/token",
            "credential_source": {"file": str(tmp_path / "subject")},
        }
        (tmp_path / "google.json").write_text(json.dumps(federated))
        variables = {
            "HOME": tmp_path,
            "AWS_ENDPOINT_URL": url,
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": "open-sesame",
            "AWS_EC2_METADATA_DISABLED": "true",
            "GOOGLE_BASE_URL": url,
            "GOOGLE_CLOUD_PROJECT": "tests",
            "GOOGLE_APPLICATION_CREDENTIALS": tmp_path / "google.json",
            "AZURE_STORAGE_ENDPOINT": url,
            "AZURE_STORAGE_ACCOUNT_NAME": "tester",
            "AZURE_STORAGE_ACCOUNT_KEY": "c2VzYW1l",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def objects(scheme="s3"):
    return provider.ProviderObjects(located(f"{scheme}://lab/run"))


@pytest.mark.parametrize("way", ["put", "upload", "upload in parts"])
def test_a_write_may_take_longer_than_a_server_may_be_silent(server, tmp_path, monkeypatch, way):
    monkeypatch.setattr(provider, "_SILENT_SECONDS", 0.2)
    monkeypatch.setattr(provider, "_PART_BYTES", 2**19 if way == "upload in parts" else 2**24)
    server.bytes_per_second, contents = 2**20, bytes(range(256)) * 2**12
    (file := tmp_path / "weights").write_bytes(contents)
    objects().put("weights", contents, "always") if way == "put" else objects().upload("weights", file)
    assert server.objects == {"/lab/run/weights": contents}
    assert len(server.requests["PUT", "/lab/run/weights"]) == (2 if way == "upload in parts" else 1)


def test_a_small_write_to_a_silent_server_is_soon_given_up(server, monkeypatch):
    monkeypatch.setattr(provider, "_SILENT_SECONDS", 0.2)
    server.silent_seconds = 2
    with pytest.raises(Unanswered):
        objects().put("redirect", b"lease", "absent")


@pytest.mark.parametrize("way", ["always", "absent", ('"1"', None), "upload"], ids=str)
@pytest.mark.parametrize(
    "failure",
    [(409, "ConditionalRequestConflict"), (409, "OperationAborted"), (400, "RequestTimeout")],
    ids=lambda failure: failure[1],
)
def test_a_write_that_is_to_be_tried_again_is(server, tmp_path, way, failure):
    server.failures = [failure] * 3  # That outlasts obstore's own tries.
    store = open_bucket(located("s3://lab/run"))
    if way == "upload":
        (tmp_path / "file").write_bytes(b"new")
        store.upload("key", tmp_path / "file")
    elif way == "always":
        store.put("key", b"new")
    else:
        assert Patient(objects(), "the bucket").swap("key", b"new", way)
    assert server.objects == {"/lab/run/key": b"new"}


@pytest.mark.parametrize(
    ("scheme", "failure"),
    [
        ("s3", (412, "PreconditionFailed")),
        ("gs", (412, "PreconditionFailed")),
        ("az", (409, "BlobAlreadyExists")),
    ],
)
def test_a_lost_race_is_not_tried_again(server, scheme, failure):
    server.objects["/lab/run/key"], server.failures = b"theirs", [failure]
    assert Patient(objects(scheme), "the bucket").swap("key", b"ours", "absent") is None
    assert server.objects == {"/lab/run/key": b"theirs"}


@pytest.mark.parametrize("failure", [(404, "NotFound"), (403, "AccessDenied"), (400, "InvalidToken")])
def test_a_write_that_is_refused_does_not_pass_for_stored(server, failure):
    server.failures = [failure]
    with pytest.raises(evo.InputError, match=f"{failure[1]}. Check the credentials"):
        open_bucket(located("s3://lab/run")).put("key", b"new")


@pytest.fixture
def aws_files(server, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    (tmp_path / ".aws").mkdir()
    return tmp_path / ".aws"


def test_aws_keys_are_renewed_before_they_expire(server, aws_files):
    keys = aws_files / "keys.json"
    command = f"{sys.executable} -S -c 'print(open(\"{keys}\").read())'"
    (aws_files / "config").write_text(f"[default]\ncredential_process = {command}\n")
    expiry = (datetime.now(UTC) + timedelta(minutes=1)).isoformat()
    for name in ("first", "second"):
        given = {"AccessKeyId": name, "SecretAccessKey": "sesame", "SessionToken": "t", "Expiration": expiry}
        keys.write_text(json.dumps({"Version": 1} | given))
        objects().put("key", b"", "always")
    assert re.findall(r"Credential=(\w+)", " ".join(server.authorizations)) == ["first", "second"]


def test_aws_keys_that_have_expired_are_read_again_from_their_file(server, aws_files):
    store = open_bucket(located("s3://lab/run"))
    store.wait_out_outages(10)
    for name in ("first", "second"):
        (aws_files / "credentials").write_text(
            f"[default]\naws_access_key_id={name}\naws_secret_access_key=s\n"
        )
        store.put(name, b"")
        server.expired = name
    assert list(server.objects) == ["/lab/run/first", "/lab/run/second"]


MANY_THREADS = """
import pathlib, sys, time
from concurrent.futures import ThreadPoolExecutor
from evo.locations import located
from evo.storage.backends.bucket.provider import ProviderObjects
from obstore.auth.boto3 import Boto3CredentialProvider

fetch = Boto3CredentialProvider.__call__
Boto3CredentialProvider.__call__ = lambda self: time.sleep(0.005) or fetch(self)  # It frees the GIL.

def work(number):
    objects, file = ProviderObjects(located("s3://lab/run")), pathlib.Path(sys.argv[1], str(number))
    objects.put("key", b"contents", "always"), objects.get("key"), objects.version("key")
    objects.download("key", file), objects.upload("key", file), objects.delete(["other"])
    objects.keys(""), objects.sizes(""), objects.children("")

work(0)
list(ThreadPoolExecutor(8).map(work, range(16)))
"""


def test_threads_that_all_ask_for_keys_do_not_deadlock(server, aws_files, tmp_path):
    """obstore calls Python for the keys under a lock, so no other request may wait with the GIL held."""
    (aws_files / "credentials").write_text("[default]\naws_access_key_id=k\naws_secret_access_key=sesame\n")
    command = [sys.executable, "-c", MANY_THREADS, tmp_path]
    subprocess.run(command, env=support.environment(), check=True, timeout=30)


def test_google_takes_a_federated_identity(server):
    objects("gs").put("key", b"", "always")
    assert server.authorizations == ["Bearer exchanged"]


def test_google_gets_each_delete_once(server):
    server.objects = {f"/lab/run/{name}": b"" for name in "abd"}
    objects("gs").delete("abcd")
    assert not server.objects and [len(times) for times in server.requests.values()] == [1] * 4


def test_google_gets_one_write_a_second_to_an_object(server):
    writer = open_bucket(located("gs://lab/paced")).writer(epoch=1)
    for name in "abc":
        writer.replace(name, b"")
    times = server.requests["PUT", "/lab/paced/writers/fence"]
    assert len(times) == 3 and all(later - earlier >= 1 for earlier, later in pairwise(times))
    assert server.requests["PUT", "/lab/paced/c"][0] - times[-1] < 1  # Other objects do not wait.


def test_a_password_in_an_endpoint_is_not_quoted(server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://ada:let-me-in@127.0.0.1:{server.server_port}")
    server.expired = "tester"
    with pytest.raises(evo.InputError) as refusal:
        open_bucket(located("s3://lab/run")).exists("key")
    assert "let-me-in" not in str(refusal.value)
