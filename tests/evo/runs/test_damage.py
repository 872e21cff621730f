"""A damaged run is found out, and going on with it makes nothing worse."""

import re
import shutil
import struct
import time

import pytest

import evo
from evo.runs.drafts import DraftRuns
from evo.runs.driver import note_device
from evo.runs.verify import verify
from evo.storage.backends import lease
from evo.storage.run import StoredRun
from evo.storage.status import status
from tests import support


def problems(run):
    return " ".join(verify(run).problems)


@pytest.mark.parametrize("generations", [5, 50, 53])
@pytest.mark.slow
def test_a_table_that_lacks_its_last_file_costs_no_weights(evolved, generations):
    run = evolved(generations=generations, **{"population.size": 2, "task.by_hand": True})
    weights = set(run.glob("weights/*/*"))
    (file := max(run.glob("individuals/*"))).unlink()
    assert f"{file} lacks it" in problems(run)
    for _ in range(2):
        with pytest.raises(evo.RunFailed, match="lacks it"):
            evo.evolve(run)
    assert set(run.glob("weights/*/*")) == weights


def test_a_flipped_bit_in_the_table_is_found(evolved):
    run = evolved()
    (file,) = run.glob("individuals/*")
    sound, rows = file.read_bytes(), support.genealogy(run)
    risks = b"|".join(re.escape(struct.pack("<d", row["risk"])[:6]) for row in rows)
    found = 0
    for place in (match.start() for match in re.finditer(risks, sound)):
        file.write_bytes(sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :])
        if support.genealogy(run) != rows:  # Otherwise it was in a page's minimum or maximum.
            assert f"{file} is damaged" in problems(run)
            found += 1
    assert found


@pytest.mark.parametrize("name", ["data/arrays.npz", "calibration.json", "ecology.json"])
def test_a_damaged_input_is_named(tmp_path, name):
    run = shutil.copytree(support.ROOT / "tests" / "fixtures" / "format-1" / "run", tmp_path / "run")
    (run / name).write_bytes((run / name).read_bytes()[:5])
    assert name in problems(run)
    with pytest.raises(evo.InputError, match=name):
        evo.evolve(run, generations=3)


def test_a_reader_whose_clock_is_ahead_sees_a_live_run_as_running(evolved, monkeypatch):
    held = lease.Lease(StoredRun(evolved()))
    clock = time.time
    monkeypatch.setattr(time, "time", lambda: clock() + 3600)
    try:
        assert status(held.run)["state"] == "running"
    finally:
        held.release("finished")


def test_a_change_of_device_is_noted(evolved):
    held = lease.Lease(run := StoredRun(evolved(**{"resources.device": "cpu"})))
    note_device(held, "cuda")
    held.release("finished")
    evo.evolve(run.path, generations=6)
    assert "trained on cuda and goes on on cpu" in (run.path / "events.log").read_text()


def test_a_refused_fork_leaves_nothing(evolved, tmp_path):
    run, out = evolved(), tmp_path / "fork"
    with pytest.raises(evo.InputError, match="Redis URL"), DraftRuns() as drafts:
        drafts.add(run)
        drafts.add(out)
        evo.evolve(evo.fork(run, 5, out), redis="unix:///nowhere?timeout=5")
    assert not out.exists()
    assert problems(run) == ""


def test_an_export_does_not_overwrite_the_run(evolved):
    run = evolved()
    refused = support.evoctl(
        "lineage", "export", run, "--format", "json", "--out", run / "run.json", status=2
    )
    assert "is part of the run" in refused.stderr
    assert problems(run) == ""
