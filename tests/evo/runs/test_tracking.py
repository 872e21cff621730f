"""A real MLflow store, W&B offline and on a mock of its server, and TensorBoard's own reader."""

import gzip
import json
import shutil
import socket
import struct
import subprocess
import sys
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import evo
from evo.genealogy import scalars
from evo.runs.tracking import process, trackers
from evo.storage.access import without_credentials
from tests import support

READ_MLFLOW = """
import json, mlflow
client = mlflow.MlflowClient()
(run,) = client.search_runs([client.get_experiment_by_name("evo-ecology").experiment_id])
history = [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, "risk/mean")]
print(json.dumps([run.info.status, run.data.params, run.data.tags, sorted(history)]))
"""


def everything_in(run):
    return b"".join(path.read_bytes() for path in run.rglob("*") if path.is_file())


def resumed(tmp_path, tracker):
    """A run in three starts, of which the second is not tracked. Returns it with its mean risks."""
    run = evo.create(support.tiny(generations=1, **{"task.by_hand": True}), tmp_path / "run")
    said = support.warnings_of(evo.evolve, run, track=tracker)
    evo.evolve(run, generations=2)
    options = "--generations", 4, "--set", "development.lr=0.01", "--track", tracker
    support.in_process("resume", run, "--workers", 0, *options)
    log = (run / "events.log").read_text()
    assert tracker not in log + " ".join(said), log
    risks = [row["risk"] for row in support.genealogy(run)]
    return run, [[g, pytest.approx(sum(risks[6 * g : 6 * g + 6]) / 6)] for g in range(5)]


@pytest.mark.slow
def test_mlflow_has_one_run_with_each_step_once(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    run, expected = resumed(tmp_path, "mlflow")
    read = subprocess.run([sys.executable, "-c", READ_MLFLOW], capture_output=True, check=True)
    state, params, tags, history = json.loads(read.stdout.splitlines()[-1])
    assert (state, history) == ("FINISHED", expected)
    assert (params["development.lr"], params["from_generation_3.development.lr"]) == ("0.05", "0.01")
    assert tags["winner.id"] == str(evo.open_genealogy(run).best()["id"])
    assert (params["generations"], tags["now.generations"]) == ("1", "4")


@pytest.mark.slow
def test_mlflow_goes_on_beside_a_deleted_experiment_and_keeps_like_names_apart(
    evolved, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    import mlflow

    client, run, notices = mlflow.MlflowClient(), evolved(generations=0), []
    client.delete_experiment(client.create_experiment("evo-ecology"))
    names = ["c#", "c+", "c_", "x" * 300 + "a", "x" * 300 + "b"]
    committed = evo.open_genealogy(run).table()["time_committed"][0].as_py()
    for step in range(2):
        tracker = trackers.opened("mlflow", run, evo.open_genealogy(run).record, notices.append)
        assert tracker.next_step == step
        tracker.log(step, committed, {f"metrics/{name}": 10 + number for number, name in enumerate(names)})
    (tracked,) = client.search_runs([client.get_experiment_by_name("evo-ecology-2").experiment_id])
    assert sorted(tracked.data.metrics.values()) == [1, 10, 11, 12, 13, 14]
    assert tracked.data.metrics["metrics/c_"] == 12
    assert "is in evo-ecology-2" in notices[0]
    assert client.get_experiment_by_name("evo-ecology").lifecycle_stage == "deleted"


def send(tracker_name, run):
    """Do in this process what the follower does. Return the run's mean risks, and the notices."""
    genealogy, notices = evo.open_genealogy(run), []
    tracker = trackers.opened(tracker_name, run, genealogy.record, notices.append)
    steps = scalars.steps(genealogy.table(), genealogy.record)
    for step in steps[tracker.next_step :]:
        tracker.log(*step)
    trackers.finish(tracker, genealogy)
    return [values["risk/mean"] for _, _, values in steps], notices


@pytest.mark.slow
def test_mlflow_has_the_winners_curves_once(evolved, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    import mlflow

    genealogy, client = evo.open_genealogy(run := evolved(generations=2)), mlflow.MlflowClient()
    send("mlflow", run), send("mlflow", run)
    (tracked,) = client.search_runs([client.get_experiment_by_name("evo-ecology").experiment_id])
    sent = client.get_metric_history(tracked.info.run_id, f"line_of_{genealogy.best()['id']}/training_loss")
    expected = [(point["step"], point["training_loss"]) for point in genealogy.curves()]
    assert expected and sorted((one.step, one.value) for one in sent) == expected


def restored(tracker_name, run, total):
    """Track 2 generations, and then another history from the founders. Return the risks by tracked name."""
    backup = shutil.copytree(run, run.with_name("backup"))
    evo.evolve(run, generations=2)
    lost, _ = send(tracker_name, run)
    shutil.rmtree(run)
    backup.rename(run)
    evo.amend(run, overrides={"seed": 2})
    evo.evolve(run, generations=total)
    assert "abandoned history" in send(tracker_name, run)[1][0]
    evo.evolve(run, generations=total + 1)
    return {"run (abandoned history)": lost, "run": send(tracker_name, run)[0]}


@pytest.mark.slow
@pytest.mark.parametrize("total", [1, 3])
def test_mlflow_shows_one_history_after_a_backup_is_restored(evolved, tmp_path, monkeypatch, total):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    import mlflow

    expected, client = restored("mlflow", evolved(generations=0), total), mlflow.MlflowClient()
    shown = {
        one.info.run_name: [m.value for m in client.get_metric_history(one.info.run_id, "risk/mean")]
        for one in client.search_runs([client.get_experiment_by_name("evo-ecology").experiment_id])
    }
    assert shown == expected


class WandbServer(BaseHTTPRequestHandler):
    """As much of W&B's server as its client needs to log a run and to resume it."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        sent = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        if self.path.endswith("file_stream"):
            for name, file in sent.get("files", {}).items():
                self.server.runs[self.path.split("/")[-2]][name] += file["content"]
        self.answer({"data": self.data(sent.get("query", ""), sent.get("variables"))})

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.answer({})

    def answer(self, fields):
        answer = json.dumps(fields).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def data(self, query, variables):
        project = {"name": "evo-ecology", "entity": {"name": "ada"}}
        if "createRunFiles" in query:
            url = f"http://127.0.0.1:{self.server.server_port}/upload"
            return {"createRunFiles": {"files": [{"name": n, "uploadUrl": url} for n in variables["files"]]}}
        if "upsertBucket" in query:
            name = variables["name"]
            self.server.runs[name]["names"] += filter(None, [variables["displayName"]])
            return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}
        if "RunResumeStatus" in query and (files := self.server.runs.get(variables["name"])):
            history = files["wandb-history.jsonl"]
            bucket = {
                "summaryMetrics": files["wandb-summary.json"][-1],
                "historyLineCount": len(history),
                "historyTail": json.dumps(history[-1:]),
                "eventsLineCount": 0,
                "eventsTail": "[]",
                "logLineCount": 0,
                "config": "{}",
                "wandbConfig": '{"t": 1}',
            }
            return {"model": project | {"bucket": bucket}}
        return {"viewer": {"id": "ada", "entity": "ada", "username": "ada"}, "model": project}

    def log_message(self, *arguments):
        pass


@pytest.mark.slow
def test_wandb_online_shows_one_history_after_a_backup_is_restored(evolved, tmp_path, monkeypatch):
    import wandb

    with ThreadingHTTPServer(("127.0.0.1", 0), WandbServer) as server:
        server.runs = defaultdict(lambda: defaultdict(list))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR", "DIR"):
            monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "5e5a3" * 8)
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        try:
            expected = restored("wandb", evolved(generations=0), 3)
        finally:
            wandb.teardown()
            server.shutdown()
    shown = {
        files["names"][-1]: [json.loads(line)["risk/mean"] for line in files["wandb-history.jsonl"]]
        for files in server.runs.values()
    }
    assert shown == expected


def wandb_records(file):
    """A 7-byte header, then LevelDB's log format: pieces with headers of 7 bytes, in 32 kB blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, pieces = file.read_bytes(), 7, b""
    while place < len(data):
        if (left := -place % 2**15) and left < 7:
            place += left
        _, size, kind = struct.unpack_from("<IHB", data, place)
        pieces, place = pieces + data[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):  # A whole record, or its last piece.
            yield Record.FromString(pieces)
            pieces = b""


@pytest.mark.slow
def test_wandb_offline_has_one_run_with_each_step_once(tmp_path, monkeypatch):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_API_KEY", "5e5a3e" * 7)
    run, expected = resumed(tmp_path, "wandb")
    (file,) = run.glob("tracking/wandb/offline-*/*.wandb")  # It needs no other folder to be synced first.
    records = list(wandb_records(file))
    assert b"5e5a3e" * 7 not in everything_in(run)

    def items(entries):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in entries}

    genealogy = evo.open_genealogy(run)
    assert {record.run.run_id for record in records if record.HasField("run")} == {genealogy.record.id}
    history = [items(record.history.item) for record in records if record.HasField("history")]
    assert [[row["_step"], row["risk/mean"]] for row in history] == expected
    config = items(item for record in records for item in record.config.update)
    assert (config["development.lr"], config["from_generation_3.development.lr"]) == (0.05, 0.01)
    assert (
        items(item for record in records for item in record.summary.update)["winner.id"]
        == genealogy.best()["id"]
    )


@pytest.mark.slow
def test_tensorboard_has_each_step_once(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run, expected = resumed(tmp_path, "tensorboard")
    events = EventAccumulator(str(run / "tracking" / "tensorboard"), purge_orphaned_data=False).Reload()
    assert [[point.step, point.value] for point in events.Scalars("risk/mean")] == expected
    (config,), (winner,) = (events.Tensors(tag) for tag in ("config", "winner"))
    assert json.loads(config.tensor_proto.string_val[0])["population.size"] == 6
    assert json.loads(winner.tensor_proto.string_val[0])["winner.id"] == evo.open_genealogy(run).best()["id"]


@pytest.mark.slow
@pytest.mark.parametrize("listens", [False, True], ids=["refuses", "hangs"])
def test_a_tracker_that_is_down_does_not_stop_the_run(evolved, tmp_path, monkeypatch, listens):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
            monkeypatch.setattr(process, "LAST_SECONDS", 8)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.getsockname()[1]}")
        run = evo.create(support.tiny(), tmp_path / "tracked")
        with pytest.warns(evo.InputWarning) as caught:
            assert evo.evolve(run, track="mlflow") == "finished"
    assert "`resume --track mlflow` sends the rest" in str(caught[-1].message)
    assert support.genealogy(run) == support.genealogy(evolved())


@pytest.mark.slow
def test_the_password_of_a_tracker_is_neither_written_nor_printed(tmp_path):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        uri = f"http://ada:open-sesame@127.0.0.1:{server.getsockname()[1]}"
        run = evo.create(support.tiny(generations=0), tmp_path / "run")
        options = "--workers", 0, "--track", "mlflow"
        done = support.evoctl("resume", run, *options, env={"MLFLOW_TRACKING_URI": uri})
    assert "mlflow is not updated" in (run / "events.log").read_text()
    assert b"sesame" not in everything_in(run) + (done.stdout + done.stderr).encode()


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("MLFLOW_TRACKING_URI", "http://ada:sesame/x1@host", "host: the port 'sesame' is no number"),
        ("MLFLOW_TRACKING_URI", "http://ada:open sesame@host", "no http://ada:open sesame@host/api"),
        ("MLFLOW_TRACKING_URI", "mysql://ada:s%40sesame@host", "host refuses s@sesame"),
        ("MLFLOW_TRACKING_URI", "mysql://host/db?password=sesame", "host refuses sesame"),
        ("MLFLOW_TRACKING_URI", "https://sesame@host", "host does not know sesame"),
        ("MLFLOW_TRACKING_TOKEN", "sesame\n", "host: invalid header 'Bearer sesame\\n'"),
        ("AWS_SECRET_ACCESS_KEY", "sesame/1", "host refuses sesame%2F1"),
        ("https_proxy", "ada:sesame@host:3128", "no proxy at ada:sesame@host:3128"),
        ("UNRELATED", "", "no https://ada:sesame@host/a and no https://host/a?sig=sesame"),
    ],
)
def test_a_librarys_message_loses_each_form_of_a_credential(monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    assert "sesame" not in without_credentials(message) and "host" in without_credentials(message)


def test_a_password_that_wandb_would_log_is_refused(monkeypatch):
    monkeypatch.setenv("WANDB_BASE_URL", "http://ada:sesame@127.0.0.1:1")
    with pytest.raises(evo.InputError, match="set WANDB_API_KEY") as refusal:
        process.check_installed("wandb")
    assert "sesame" not in str(refusal.value)


def test_a_missing_extra_is_named_before_a_run_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "find_spec", lambda name: None)
    with pytest.raises(evo.InputError, match=r"pip install '\.\[wandb\]'"):
        support.in_process("run", "quickstart", "--out", tmp_path / "run", "--track", "wandb")
    assert not any(tmp_path.iterdir())
