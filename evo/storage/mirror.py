"""Keeping Redis level with a live run.

A thread of the driver copies from the committed files. The generation loop never waits for Redis, nothing
uncommitted can reach it, and catching up after an outage is the same work as keeping up.
"""

import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import redis

from ecology import InputError
from evo.errors import Fenced
from evo.storage.lease import Lease
from evo.storage.redis_copy import RedisCopy, connect, without_password

_POLL_SECONDS = 0.5
# The shell ends the server when its input closes, which also happens when the driver is killed outright.
_UNTIL_INPUT_CLOSES = 'folder=$1; shift; "$@" & read _; kill -9 $!; wait; rm -rf "$folder"'


@contextmanager
def mirroring(lease: Lease, url: str) -> Iterator[None]:
    """Copy the run to Redis while the block lasts, and once more at its end."""
    done = threading.Event()

    def keep_level() -> None:
        reachable, last_round = True, False
        while True:
            try:
                copy.update(lease.writer.epoch)
            except (redis.RedisError, OSError, InputError, Fenced) as error:
                if reachable or last_round:
                    outlook = "`evoctl verify --rebuild-redis` fills it" if last_round else "the run goes on"
                    lease.writer.notice(
                        f"Redis at {without_password(url)} is not updated ({error}); {outlook}."
                    )
                reachable = False
            else:
                if not reachable:
                    lease.writer.notice("Redis has caught up.")
                reachable = True
            if last_round:
                return
            last_round = done.wait(_POLL_SECONDS)

    with connect(url) as client:
        copy = RedisCopy(client, lease.run)
        thread = threading.Thread(target=keep_level, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


@contextmanager
def private_server(notice: Callable[[str], None]) -> Iterator[str | None]:
    """The URL of a Redis that lasts as long as the block and that only this user can reach, if one starts."""
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if program is None:
        notice("No redis-server or valkey-server is on PATH: the genealogy goes to Parquet alone.")
        yield None
        return
    folder = tempfile.mkdtemp(prefix="evo-redis-")
    socket = Path(folder) / "socket"
    server = [program, "--port", "0", "--unixsocket", str(socket), "--save", "", "--dir", folder]
    with subprocess.Popen(
        ["sh", "-c", _UNTIL_INPUT_CLOSES, "sh", folder, *server],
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
