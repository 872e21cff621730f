"""Several runs under one command: side by side, interrupted, and failing."""

import json
import os
import re
import signal
import subprocess
from contextlib import contextmanager

import psutil
import pytest
import torch

import evo
from evo.storage.run import StoredRun
from evo.studies.runner import evolve_all
from evoctl.commands.study import _listed
from evoctl.launch import Launch
from tests import support


def state(run):
    return evo.open_genealogy(run).status()["state"]


def check_equal_to_single_runs(runs, scratch):
    for run in runs:
        alone = evo.create(StoredRun(run).config.model_dump(), scratch / "alone" / run.name)
        evo.evolve(alone)
        assert support.genealogy(run) == support.genealogy(alone)


@contextmanager
def held(command, runs):
    """The command, once both its runs are under way."""
    with subprocess.Popen(
        [*support.EVOCTL, *map(str, command)],
        env=support.environment(),
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            support.until(lambda: all(StoredRun.exists(run) and state(run) == "running" for run in runs))
            family = psutil.Process(process.pid).children(recursive=True)
            yield process
            support.until(lambda: not any(map(alive, family)), seconds=60)
        finally:
            process.kill()


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_the_same_command_goes_on_after_ctrl_c_and_after_kill(tmp_path):
    (tmp_path / "hold").touch()
    settings = {"task.switches": str(tmp_path), "task.by_hand": True}
    config = support.write_config(tmp_path / "tiny.toml", support.tiny(**settings))
    out = tmp_path / "study"
    command = ["study", config, "--out", out, "--seeds", 2, "--control", "--workers", 0]
    runs = [out / name for name in ("seed-0", "neutral_seed-0", "seed-1", "neutral_seed-1")]

    with held([*command, "--jobs", 2], runs[:2]) as process:
        os.killpg(process.pid, signal.SIGINT)
        said = process.communicate(timeout=120)[1]
    assert process.returncode == 130 and "same command goes on" in said and "Traceback" not in said
    assert list(map(state, runs)) == ["stopped"] * 4

    with held([*command, "--jobs", 2], runs[:2]) as process:
        process.kill()
    assert list(map(state, runs[:2])) == ["interrupted"] * 2

    (tmp_path / "hold").unlink()
    assert "above control" in support.in_process(*command)
    compared = json.loads(support.in_process(*command, "--json"))
    assert compared == json.loads(support.in_process("compare", *runs, "--json"))
    assert (out / "comparison.png").read_bytes().startswith(b"\x89PNG")
    check_equal_to_single_runs(runs, tmp_path)


@pytest.mark.slow
def test_runs_side_by_side_share_one_ray(tmp_path):
    config = support.write_config(
        tmp_path / "tiny.toml", support.tiny(generations=1, **{"task.by_hand": True})
    )
    support.in_process("study", config, "--out", tmp_path / "study", "--seeds", 2, "--jobs", 2)
    runs = sorted((tmp_path / "study").glob("seed-*"))
    nodes = [re.findall(r"\(node (\w+)", (run / "events.log").read_text()) for run in runs]
    assert nodes[0] == nodes[1] and len(nodes[0]) == 1
    check_equal_to_single_runs(runs, tmp_path)


def note_cores(run):
    (run / "cores").write_text(str(torch.get_num_threads()))
    return "finished"


@pytest.mark.slow
def test_processes_side_by_side_divide_the_cores(tmp_path, monkeypatch):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.setenv(name, "2")
    runs = evo.create_study(support.tiny(), tmp_path / "study", seeds=2)
    evolve_all(runs, note_cores, lambda ended: None, jobs=2)
    assert [(run / "cores").read_text() for run in runs] == ["1", "1"]


def test_a_failing_run_does_not_hold_up_the_others(tmp_path):
    (tmp_path / "raise").touch()
    grid = {"task.switches": [str(tmp_path), ""]}
    runs = evo.create_study(support.tiny(), tmp_path / "study", seeds=1, grid=grid)
    with pytest.raises(evo.RunFailed, match=r"1 of 2 runs did not finish.*the switch is on"):
        Launch(workers=0).finish_all(runs)
    assert list(map(state, runs)) == ["failed", "finished"]
    (tmp_path / "raise").unlink()
    ended = []
    Launch(workers=0).finish_all(runs, ended.append)
    assert [(ending.run, ending.state) for ending in ended] == [(runs[0], "finished")]


def test_an_interrupted_run_is_reported_with_its_cost(tmp_path):
    def interrupted(run):
        raise KeyboardInterrupt

    ended = []
    with pytest.raises(KeyboardInterrupt):
        evolve_all([tmp_path / "first", tmp_path / "second"], interrupted, ended.append)
    assert [(ending.run.name, ending.state) for ending in ended] == [("first", "stopped")]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1, 2.5,1e-3", [1, 2.5, 0.001]),
        ("rank,tournament", ["rank", "tournament"]),
        ("texts/a,2024-01-01", ["texts/a", "2024-01-01"]),
        ('["en"],["en","fr"]', [["en"], ["en", "fr"]]),
        ("true,false", [True, False]),
    ],
)
def test_values_on_the_command_line(text, values):
    assert _listed("--grid", f"key={text}") == ("key", values)


@pytest.mark.parametrize("assignment", ["key", "key=", "=1", "key=a,,b"])
def test_a_list_without_values_is_refused(assignment):
    with pytest.raises(evo.InputError, match="takes a name and its values"):
        _listed("--grid", assignment)
