"""The example, as somebody with a copy of it would run it."""

import shutil
import subprocess
import uuid
from contextlib import contextmanager

import evo
from evo.storage import individuals, lease
from evo.storage.folder import RunFolder
from tests import support
from tests.cluster import rig


def reached(run):
    return individuals.last_generation(RunFolder(run)) if RunFolder.exists(run) else None


def test_killed_and_resumed_on_ray_it_equals_its_unbroken_run_and_leaves_no_process(tmp_path):
    project, run = shutil.copytree(support.ROOT / "examples", tmp_path / "project"), tmp_path / "ray"
    unbroken = evo.create(project / "spirals.toml", tmp_path / "unbroken")
    evo.evolve(unbroken)
    rows = support.genealogy(unbroken)
    assert (
        max(row["metric_accuracy"] for row in rows) > 0.95 > max(row["metric_accuracy"] for row in rows[:8])
    )
    assert len({row["generation"] for row in rows if row["slot"] and row["trait_dropout"] > 0}) == 13

    mark = uuid.uuid4().hex

    @contextmanager
    def driving(*arguments):
        """Gives the driver and all of the run's processes, as soon as it has committed a generation."""
        command, before = [*support.EVOCTL, *arguments, "--workers", "2"], reached(run)
        with subprocess.Popen(command, cwd=tmp_path, env=support.environment({"MARK": mark})) as driver:
            try:
                support.until(lambda: driver.poll() is not None or reached(run) != before, every=0.2)
                assert driver.poll() is None
                yield driver, rig.marked(mark)
            finally:
                driver.kill()

    with driving("run", "project/spirals.toml", "--out", "ray") as (driver, killed):
        driver.kill()
    assert lease.standing(RunFolder(run)).state == "interrupted"
    assert reached(run) < rows[-1]["generation"]

    shutil.rmtree(project)
    with driving("resume", "ray") as (driver, resumed):
        assert driver.wait(300) == 0
    assert support.genealogy(run) == rows
    rig.assert_all_end(killed | resumed)
