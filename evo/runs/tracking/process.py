"""The driver's side of tracking.

The tracker's library runs in a process of its own. There it can neither hold up the run when its server is
down, nor draw from the global generators in the middle of a birth.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import get_args

from ecology import InputError
from evo.errors import missing_extra
from evo.runs.tracking import TrackerName
from evo.storage.backends.lease import Lease

TRACKERS = get_args(TrackerName)
LAST_SECONDS = 60.0
"""How long a run that has ended waits for a tracker that makes no progress."""
PROGRESS = "."
"""The line by which the process shows that it has sent something."""
_QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # Its own retries would take minutes, and the process tries again anyway.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_SILENT": "true",
}


def check_installed(name: str) -> None:
    if name not in TRACKERS:
        raise InputError(f"there is no tracker {name!r}; there are {', '.join(TRACKERS)}")
    is_local = name == "mlflow" and os.environ.get("MLFLOW_TRACKING_URI", "sqlite").startswith("sqlite")
    if not all(map(find_spec, (name, "sqlalchemy", "alembic") if is_local else (name,))):
        raise InputError(missing_extra("tracking", name))
    if name == "wandb" and "@" in os.environ.get("WANDB_BASE_URL", ""):
        raise InputError(
            "WANDB_BASE_URL has credentials in it, which wandb would write into its logs: "
            "take them out, and set WANDB_API_KEY"
        )


@contextmanager
def tracking(lease: Lease, name: str) -> Iterator[None]:
    """Keep the tracker level with the run while the block lasts. The process ends when its input closes."""
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "evo.runs.tracking.follower", name, str(lease.run.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=_QUIET | os.environ,
        text=True,
        start_new_session=True,  # Ctrl-C must not end it before the run has stopped.
    )
    assert process.stdin is not None and process.stdout is not None
    output, progressed = process.stdout, threading.Event()

    def relay() -> None:
        for line in output:
            if line.strip() == PROGRESS:
                progressed.set()
            else:
                lease.writer.notice(line.strip())

    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    try:
        yield
    finally:
        process.stdin.close()
        try:
            progressed.set()
            while progressed.is_set() and process.poll() is None:
                progressed.clear()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(LAST_SECONDS)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        thread.join(1)
        if process.wait():
            lease.writer.warn(f"{name} does not have all of this run: `resume --track {name}` sends the rest")
