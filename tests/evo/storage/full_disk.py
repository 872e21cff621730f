"""full_disk.py FOLDER REDIS: on a small file system of its own, fill the disk during a run and a prune."""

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


def prune_when_full(disk, free_pages):
    for name in disk.iterdir():
        shutil.rmtree(name) if name.is_dir() else name.unlink()
    settings = {"checkpoint.keep_every": 1, "task.by_hand": True}
    evo.evolve(run := evo.create(support.tiny(generations=6, **settings), disk / "run"))
    foreseen = evo.prune(run)
    for expected in (foreseen, {"generations": [], "checkpoints": 0, "bytes": 0}):
        (disk / "filler").unlink(missing_ok=True)
        (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - free_pages * PAGE))
        assert evo.prune(run, remove=True) == expected | {"removed": True}
        assert verify(run).problems == []
        assert evo.open_genealogy(run).status()["state"] == "finished"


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
    for free_pages in range(4):
        prune_when_full(disk, free_pages)
    print(pages)
