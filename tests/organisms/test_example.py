"""The example, as somebody with a copy of it would run it."""

import shutil
import subprocess
from contextlib import suppress

import psutil

import evo
from evo.storage import individuals
from evo.storage.folder import RunFolder
from tests import support


def test_killed_and_resumed_on_two_ray_workers_it_equals_its_unbroken_run_in_one_process(tmp_path):
    project, run = shutil.copytree(support.ROOT / "examples", tmp_path / "project"), tmp_path / "ray"
    unbroken = evo.create(project / "spirals.toml", tmp_path / "unbroken")
    evo.evolve(unbroken)
    rows = support.genealogy(unbroken)
    assert (
        max(row["metric_accuracy"] for row in rows) > 0.95 > max(row["metric_accuracy"] for row in rows[:8])
    )
    assert len({row["generation"] for row in rows if row["slot"] and row["trait_dropout"] > 0}) == 13

    command = [*support.EVOCTL, "run", "project/spirals.toml", "--out", "ray", "--workers", "2"]
    driver = psutil.Popen(command, cwd=tmp_path, env=support.environment(), stderr=subprocess.DEVNULL)
    try:
        support.until(lambda: driver.poll() is not None or list(run.glob("individuals/*.parquet")))
        assert driver.poll() is None
    finally:
        for process in [driver, *driver.children(recursive=True)] if driver.poll() is None else []:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        driver.wait()
    assert individuals.last_generation(RunFolder(run)) < rows[-1]["generation"]

    shutil.rmtree(project)
    support.evoctl("resume", run, "--workers", 2, cwd=tmp_path)
    assert support.genealogy(run) == rows
