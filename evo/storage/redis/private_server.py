"""A Redis server for one local run."""

import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from evo.storage.scratch import scratch_folder

# The shell ends the server when its input closes, which also happens when the driver is killed outright.
_UNTIL_INPUT_CLOSES = 'folder=$1; shift; "$@" & read _; kill -9 $!; wait; rm -rf "$folder"'


@contextmanager
def private_server(notice: Callable[[str], None]) -> Iterator[str | None]:
    """The URL of a Redis that lasts as long as the block and that only this user can reach, if one starts."""
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if program is None:
        notice("No redis-server or valkey-server is on PATH: the genealogy goes to Parquet alone.")
        yield None
        return
    with scratch_folder("evo-redis-", short=True) as folder:
        socket = folder / "socket"
        server = [program, "--port", "0", "--unixsocket", str(socket), "--save", "", "--dir", str(folder)]
        with subprocess.Popen(
            ["sh", "-c", _UNTIL_INPUT_CLOSES, "sh", folder.parent, *server],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C must not end it before the run has stopped.
        ):
            deadline = time.monotonic() + 5
            while not socket.exists() and time.monotonic() < deadline:
                time.sleep(0.01)
            if socket.exists():
                notice(f"Redis for this run: unix://{socket}")
                yield f"unix://{socket}"
            else:
                notice(f"{program} did not start: the genealogy goes to Parquet alone.")
                yield None
