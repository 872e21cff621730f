"""full_disk.py FOLDER REDIS: on a small file system of its own, fill the disk at every point of a run."""

import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import evo
from evo.runs.verify import verify
from tests import support

PAGE = os.sysconf("SC_PAGE_SIZE")

if __name__ == "__main__":
    folder, redis = Path(sys.argv[1]), sys.argv[2]
    settings = {"population.size": 3, "checkpoint.keep_every": 1, "task.by_hand": True}
    config = support.tiny(generations=3, **settings)
    evo.evolve(reference := evo.create(config, folder / "undisturbed"), redis=redis)
    (disk := folder / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", disk], check=True)
    for pages in itertools.count():
        run = evo.create(config, disk / "run")
        (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - pages * PAGE))
        try:
            evo.evolve(run, redis=redis)
            break
        except evo.RunFailed as error:
            assert "the disk is full" in str(error), error
        assert evo.open_genealogy(run).status()["state"] != "running"
        (disk / "filler").unlink()
        evo.evolve(run, redis=redis)
        assert support.genealogy(run) == support.genealogy(reference)
        assert verify(run, redis).problems == []
        shutil.rmtree(run)
    print(pages)
