"""The trackers, on a real MLflow store, in W&B's offline mode, and through TensorBoard's own reader."""

import json
import socket
import struct
import subprocess
import sys

import pytest

import evo
from evo.runs.tracking import process
from tests import support

READ_MLFLOW = """
import json, mlflow
client = mlflow.MlflowClient()
(run,) = client.search_runs([client.get_experiment_by_name("evo-ecology").experiment_id])
history = [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, "risk/mean")]
print(json.dumps([run.info.status, run.data.params, run.data.tags, sorted(history)]))
"""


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
    run, expected = resumed(tmp_path, "wandb")
    records = [
        record
        for file in sorted(run.glob("tracking/wandb/offline-*/*.wandb"))
        for record in wandb_records(file)
    ]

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


def test_a_missing_extra_is_named_before_a_run_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "find_spec", lambda name: None)
    with pytest.raises(evo.InputError, match=r"pip install '\.\[wandb\]'"):
        support.in_process("run", "quickstart", "--out", tmp_path / "run", "--track", "wandb")
    assert not any(tmp_path.iterdir())
