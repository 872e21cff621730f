"""Keeping Redis level with a live run.

A thread of the driver copies from the committed files. The generation loop never waits for Redis, nothing
uncommitted can reach it, and catching up after an outage is the same work as keeping up.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import redis

from ecology import InputError
from evo.errors import RunFailed, StoreUnreachable
from evo.storage.backends.lease import Lease
from evo.storage.redis.connection import connect, without_password
from evo.storage.redis.copy import RedisCopy, TooSmall


@contextmanager
def mirroring(lease: Lease, url: str) -> Iterator[None]:
    """Copy the run to Redis while the block lasts, and once more at its end."""
    done = threading.Event()

    def keep_level() -> None:
        reachable, last_round = True, False
        while True:
            try:
                copy.update(lease.writer.epoch)
            except TooSmall as error:
                lease.writer.warn(f"Redis at {without_password(url)} is no longer updated: {error}")
                return
            except StoreUnreachable:  # That is no fault of Redis, and the run says so itself.
                pass
            except (redis.RedisError, OSError, InputError, RunFailed) as error:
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
            last_round = done.wait(lease.run.store.poll_seconds)

    with connect(url) as client:
        copy = RedisCopy(client, lease.run)
        thread = threading.Thread(target=keep_level, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
