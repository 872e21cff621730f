"""follower.py TRACKER RUN: send a run's generations to a tracker, until the input closes and all is sent.

Each line of output is a notice for the run's log. It exits 1 if the tracker is still behind at the end.
"""

import os
import sys
import threading
import time
from contextlib import suppress
from functools import partial

from evo.genealogy import scalars
from evo.genealogy.queries import Genealogy, open_genealogy
from evo.locations import Location, located
from evo.runs.tracking.process import PROGRESS
from evo.runs.tracking.trackers import Tracker, finish, opened
from evo.storage.access import without_credentials

_POLL_SECONDS, _RETRY_SECONDS = 1.0, 10.0


def main(name: str, path: Location) -> int:
    # The libraries print too, so the real output is kept for notices alone.
    notices = os.dup(1)
    os.dup2(2, 1)
    ended = threading.Event()

    def await_end() -> None:
        os.read(0, 1)
        ended.set()

    threading.Thread(target=await_end, daemon=True).start()
    genealogy, tracker, is_down = open_genealogy(path), None, False
    while True:
        is_last, started = ended.is_set(), time.monotonic()
        try:
            tracker = tracker or opened(name, path, genealogy.record, partial(_say, notices))
            _send(genealogy, tracker, notices)
            if is_last:
                finish(tracker, genealogy)
                return 0
            if is_down:
                _say(notices, f"{name} has caught up.")
            is_down = False
        except Exception as error:  # Each library has errors of its own, and none may matter to the run.
            if not is_down:
                cause = " ".join(without_credentials(str(error)).split())[:200]
                _say(notices, f"{name} is not updated ({type(error).__name__}: {cause}); the run goes on.")
            if is_last:
                return 1
            # Opening it again asks how far it has come, which also settles a write whose answer was lost.
            tracker, is_down = None, True
        # A long table must not keep a core busy.
        ended.wait(_RETRY_SECONDS if is_down else max(_POLL_SECONDS, 5 * (time.monotonic() - started)))


def _send(genealogy: Genealogy, tracker: Tracker, notices: int) -> None:
    table = genealogy.table()
    if len(table) and table["generation"][-1].as_py() >= tracker.next_step:
        for step in scalars.steps(table, genealogy.record, tracker.next_step):
            tracker.log(*step)
            tracker.next_step = step[0] + 1
            _say(notices, PROGRESS)


def _say(notices: int, line: str) -> None:
    with suppress(OSError):  # The driver may have been killed.
        os.write(notices, f"{line}\n".encode(errors="backslashreplace"))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], located(sys.argv[2])))
