"""crashes.py FOLDER REDIS: kill a run before each of its changes to the file system in turn, and resume."""

import itertools
import os
import shutil
import signal
import sys
import threading
import traceback
from pathlib import Path
from types import SimpleNamespace

import evo
from evo.runs.verify import verify
from evo.storage.backends import folder_writer
from tests import support

CHANGES = {"os.rename", "os.mkdir", "os.remove", "os.rmdir", "shutil.rmtree"}


def in_child(action):
    """Forking spares each trial the import of torch."""
    if (pid := os.fork()) == 0:
        try:
            action()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def trial(folder, redis, config, expected, step):
    run = folder / str(step)

    def crash():
        evo.create(config, run)
        changes = itertools.count()

        def hook(event, _):
            if (
                event in CHANGES
                and threading.current_thread().name.startswith(("MainThread", "saver", "committer"))
                and next(changes) == step
            ):
                os.kill(os.getpid(), signal.SIGKILL)

        # The hook sees only the calls that Python makes.
        folder_writer.LocalFileSystem = lambda: SimpleNamespace(delete_dir=shutil.rmtree)
        sys.addaudithook(hook)
        evo.evolve(run, redis=redis)

    def resume():
        if any((run / "individuals").iterdir()):
            seen = support.genealogy(run)
            assert seen == expected[: len(seen)] and len(seen) % 2 == 0
        evo.evolve(run, redis=redis)
        assert support.genealogy(run) == expected
        assert verify(run, redis).problems == []
        assert stored(run) == stored(folder / "undisturbed")

    crashed = in_child(crash)
    assert crashed in (0, -signal.SIGKILL) and in_child(resume) == 0, step
    return crashed


def stored(run):
    return sorted(path.relative_to(run) for path in (run / "weights").rglob("*"))


if __name__ == "__main__":
    folder, redis = Path(sys.argv[1]), sys.argv[2]
    retention = {"checkpoint.keep_last": 1, "checkpoint.keep_every": 0, "task.by_hand": True}
    config = support.tiny(generations=2, **{"population.size": 2, "mutation.weight_sigma": 1} | retention)
    evo.evolve(evo.create(config, folder / "undisturbed"), redis=redis)
    expected = support.genealogy(folder / "undisturbed")
    print(next(step for step in itertools.count() if not trial(folder, redis, config, expected, step)))
