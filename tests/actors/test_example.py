"""The example, as somebody with a copy of it would run it."""

import shutil
import subprocess
import uuid
from contextlib import contextmanager

import pytest

import evo
from evo.storage.backends import lease
from evo.storage.run import StoredRun
from tests import support
from tests.actors import rig

pytestmark = pytest.mark.slow


def test_killed_and_resumed_on_ray_it_equals_its_unbroken_run_and_leaves_no_process(tmp_path):
    project, run = shutil.copytree(support.ROOT / "examples", tmp_path / "project"), tmp_path / "ray"
    unbroken = evo.create(project / "spirals.toml", tmp_path / "unbroken")
    evo.evolve(unbroken)
    rows = support.genealogy(unbroken)
    assert (
        max(row["metric_accuracy"] for row in rows) > 0.95 > max(row["metric_accuracy"] for row in rows[:8])
    )
    assert len({row["generation"] for row in rows if row["slot"] and row["trait_dropout"] > 0}) == 13

    mark, errors = uuid.uuid4().hex, tmp_path / "errors"

    def state():
        return StoredRun.exists(run) and lease.lease_status(StoredRun(run)).state

    @contextmanager
    def driving(*arguments):
        """Gives the driver and all of the run's processes, as soon as it has committed a generation."""
        command, env = [*support.EVOCTL, *arguments, "--workers", "2"], support.environment({"MARK": mark})
        with errors.open("w") as log, subprocess.Popen(command, cwd=tmp_path, env=env, stderr=log) as driver:
            try:
                support.until(lambda: driver.poll() is not None or state() == "running", every=0.2)
                before = rig.reached(run)
                support.until(lambda: driver.poll() is not None or rig.reached(run) > before)
                assert driver.poll() is None, errors.read_text()
                yield driver, rig.marked(mark)
            finally:
                driver.kill()

    start = ["run", "project/spirals.toml", "--out", "ray", "--or-resume"]
    with driving(*start) as (_, everything):
        rig.kill_all(everything)
    assert state() == "interrupted"

    with driving(*start) as (driver, orphaned):
        driver.kill()
    assert state() == "interrupted"
    assert rig.reached(run) < rows[-1]["generation"]

    shutil.rmtree(project)
    with driving("resume", "ray") as (driver, resumed):
        assert driver.wait(300) == 0, errors.read_text()
    assert "Traceback" not in errors.read_text(), errors.read_text()
    assert support.genealogy(run) == rows
    rig.assert_all_end(orphaned | resumed)
