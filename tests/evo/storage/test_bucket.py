"""What only a bucket can do to a run, on a real S3 server."""

import json
import os
import signal
import subprocess
import threading
import time
from collections import Counter

import duckdb
import pytest
from fsspec.implementations.arrow import ArrowFSWrapper

import evo
from evo.runs.verify import verify
from evo.storage import individuals
from evo.storage.backends import lease
from evo.storage.backends.bucket.provider import ProviderObjects
from evo.storage.redis.copy import RedisCopy
from evo.storage.run import StoredRun
from evo.storage.stores import open_store
from tests import support
from tests.actors import rig

pytestmark = pytest.mark.slow
HERE = "--workers", 0


@pytest.fixture
def run(s3, tmp_path):
    subject = rig.Subject(tmp_path, s3.address(), generations=10_000, **rig.RICH, **{"population.size": 3})
    yield subject
    subject.close()


def test_a_killed_run_is_resumed_from_elsewhere_by_one_of_two_racers_and_outlasts_an_outage(
    s3, run, tmp_path
):
    run.start(*HERE)
    run.advance()
    run.driver.kill()
    run.driver.wait()
    run.config_file.unlink()
    (elsewhere := tmp_path / "elsewhere").mkdir()
    command = [*support.EVOCTL, "resume", str(run.path), "--workers", "0"]
    options = {"env": support.environment(), "cwd": elsewhere, "stderr": subprocess.PIPE, "text": True}
    racers = [subprocess.Popen(command, start_new_session=True, **options) for _ in range(2)]
    try:
        loser = support.until(lambda: next((racer for racer in racers if racer.poll() is not None), None))
        assert loser.returncode == 2 and "is being written by" in loser.stderr.read()
        (run.driver,) = set(racers) - {loser}
        run.advance()
        s3.restart(seconds=lease.lapse_seconds(StoredRun(run.path)))
        run.advance()
        support.in_process("stop", run.path)
        assert run.driver.wait(60) == 0 and "Waiting for s3://" in run.driver.stderr.read()
    finally:
        rig.kill_all(map(rig.psutil.Process, (racer.pid for racer in racers if racer.poll() is None)))
    run.switch("slow", on=False)
    evo.evolve(run.path, generations=run.generation + 2)
    rows = run.undisturbed()
    assert support.genealogy(run.path) == rows and verify(run.path).problems == []
    assert read_by_duckdb(run.path) == [(row["id"], row["risk"]) for row in rows]
    assert not any(s3.secret.encode() in contents for contents in s3.contents(run.path).values())
    assert not list(elsewhere.iterdir())


def read_by_duckdb(address):
    """It lists and reads the files itself. Its own S3 client is an extension that it would download."""

    class Bucket(ArrowFSWrapper):
        protocol = "bucket"

        @classmethod
        def _strip_protocol(cls, path):
            return path.removeprefix("bucket://").strip("/")

    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    connection.register_filesystem(Bucket(support.s3_files()))
    files = f"{address}/individuals/*.parquet".replace("s3://", "bucket://")
    return connection.execute("select id, risk from read_parquet(?) order by id", [files]).fetchall()


def test_a_frozen_writer_that_wakes_changes_nothing(s3, run):
    run.start(*HERE)
    run.advance()
    run.switch("hold")  # Within a birth, with all that is before it stored.
    time.sleep(3)
    run.driver.send_signal(signal.SIGSTOP)
    run.switch("hold", on=False)
    evo.evolve(run.path, generations=run.generation + 3)
    before = s3.contents(run.path)
    run.driver.send_signal(signal.SIGCONT)
    assert "another writer has taken over" in run.ended(1)
    assert s3.contents(run.path) == before
    assert support.genealogy(run.path) == run.undisturbed()


def test_requests_do_not_grow_with_age(s3, redis_server, monkeypatch):
    """The threads that go by the clock would count the machine's load, so Redis is updated by generation."""
    monkeypatch.setattr(individuals, "BLOCK", 2)
    counts = Counter()
    for name in ("get", "download", "version", "put", "upload", "children", "keys", "delete"):

        def counted(self, *given, real=getattr(ProviderObjects, name), **more):  # noqa: B008
            answer = real(self, *given, **more)
            if not threading.current_thread().name.endswith(("(_renew)", "(keep_level)")):
                counts[len(ends)] += 1 + (len(answer) if isinstance(answer, list | dict) else 0)
            return answer

        monkeypatch.setattr(ProviderObjects, name, counted)
    ends = []
    settings = {"population.size": 2, "task.by_hand": True, "checkpoint.keep_every": 2}
    run = evo.create(support.tiny(generations=60, **settings), s3.address())
    copy = RedisCopy(redis_server.client(), StoredRun(run))
    evo.evolve(run, on_generation=lambda _: ends.append(copy.update(epoch=1)))
    assert evo.open_genealogy(run.name, redis_server.url).status()["generation"] == 60
    early, late = (sum(counts[number] for number in range(start, start + 16)) for start in (4, 42))
    assert late < 1.25 * early  # Each listed name counts too, as it would fill a page.


def test_what_a_killed_upload_left_is_replaced(s3, monkeypatch):
    address, upload = s3.address(), ProviderObjects.upload

    def killed(self, key, file):
        upload(self, f"{key}.left", file)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ProviderObjects, "upload", killed)
        evo.create(support.tiny(), address)
    open_store(address).put("notes/mine.txt", b"mine")
    with pytest.raises(evo.InputError, match="already holds something"):
        evo.create(support.tiny(), address)
    open_store(address).remove("notes")
    evo.create(support.tiny(), address)
    assert not [name for name in s3.contents(address) if name.endswith(".left") or name.startswith(".")]


def test_a_server_that_ignores_conditions_is_refused(s3, monkeypatch):
    put = ProviderObjects.put
    monkeypatch.setattr(
        ProviderObjects, "put", lambda self, key, contents, _: put(self, key, contents, "always")
    )
    with pytest.raises(evo.InputError, match="ignores conditional writes"):
        evo.create(support.tiny(), s3.address())


def test_wrong_credentials_a_missing_bucket_and_a_dead_server_are_named(s3, monkeypatch):
    with pytest.raises(evo.InputError, match=r"s3://nowhere/run .*(NoSuchBucket|nothing at that address)"):
        evo.open_genealogy("s3://nowhere/run")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    with pytest.raises(evo.InputError, match="cannot be used") as refusal:
        evo.create(support.tiny(), s3.address())
    assert "mistyped" not in str(refusal.value) and "\n" not in str(refusal.value)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{support.free_port()}")
    with pytest.raises(evo.RunFailed, match="has not answered"):
        evo.open_genealogy(s3.address())


def test_a_profile_gives_credentials_and_endpoint(s3, tmp_path):
    run = evo.create(support.tiny(), s3.address())
    (tmp_path / "credentials").write_text(
        f"[lab]\naws_access_key_id={s3.key}\naws_secret_access_key={s3.secret}\n"
    )
    (tmp_path / "config").write_text(f"[profile lab]\nregion=us-east-1\nendpoint_url={s3.endpoint}\n")
    given = {"AWS_SHARED_CREDENTIALS_FILE": tmp_path / "credentials", "AWS_CONFIG_FILE": tmp_path / "config"}
    given |= {"AWS_PROFILE": "lab", "AWS_EC2_METADATA_DISABLED": "true"}
    others = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    done = subprocess.run(
        [*support.EVOCTL, "status", str(run), "--json"], env=others | given, capture_output=True
    )
    assert json.loads(done.stdout)["state"] == "stopped", done.stderr
