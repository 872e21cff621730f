"""Comparing a run's copy in Redis with its folder."""

from collections.abc import Iterator

import numpy as np
import redis

from ecology import InputError
from evo.storage import individuals
from evo.storage.backends import lease
from evo.storage.redis.connection import connect, without_password
from evo.storage.redis.copy import Keys, RedisCopy, encoded_rows
from evo.storage.run import StoredRun


def audit(run: StoredRun, url: str, rebuild: bool) -> list[str]:
    """The differences, after writing the copy anew if `rebuild` is set. A live run's copy may lag."""
    try:
        with connect(url) as client:
            if rebuild:
                copy = RedisCopy(client, run)
                copy.erase()
                copy.update(lease.lease_status(run).epoch)
            return list(_differences(run, client))
    except redis.RedisError as error:
        raise InputError(f"Redis at {without_password(url)} cannot be used: {error}") from error


def _differences(run: StoredRun, client: redis.Redis) -> Iterator[str]:
    keys, live = Keys.of(run.record.id), lease.lease_status(run).state == "running"
    with client.pipeline() as snapshot:
        snapshot.hlen(keys.rows)
        snapshot.get(keys.parents)
        snapshot.hget(keys.run, "best")
        snapshot.exists(keys.alive)  # A driver sends its last rows just after it has ended its lease.
        count, parents, best, is_mirrored = snapshot.execute()
    parents = np.frombuffer(parents or b"", np.uint8)
    total, best_row, mend = 0, None, "`--rebuild-redis` mends that"
    for block in individuals.blocks(run):
        shared = block.slice(0, max(count - total, 0))
        if len(shared):
            held: list[bytes | None] = client.hmget(keys.rows, shared["id"].to_pylist())  # type: ignore[assignment]
            expected = individuals.parent_ids(shared).astype("<i8").view(np.uint8)
            if held != encoded_rows(shared) or not np.array_equal(
                parents[8 * total : 8 * (total + len(shared))], expected
            ):
                yield f"Redis differs from Parquet in ids {total} to {total + len(shared) - 1}; {mend}"
            best_row = individuals.best_row(shared, run.record, best_row)
        total += len(block)
    if count > total or (count < total and not (live or is_mirrored)):
        yield f"Redis holds {count} individuals and Parquet {total}; {mend}"
    elif best_row and best != str(best_row["id"]).encode():
        yield f"Redis names another individual as the best; {mend}"
