"""The two places that hold a run's individuals: its folder, and its copy in Redis.

A run only grows, and by whole generations. So what was read once stays true, and a query that takes several
reads needs no snapshot.
"""

import json
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json
import redis
from pydantic import ValidationError

from ecology import InputError
from evo.genealogy.pedigree import NOBODY, Ids
from evo.storage import individuals
from evo.storage.folder import Record, RunFolder
from evo.storage.individuals import Row
from evo.storage.redis_copy import RUNS, Keys, connect, without_password
from evo.storage.status import status

_POLL_SECONDS = 0.2
_ROWS_PER_COMMAND = 5_000
_ROWS_PER_TRIP = 100_000


class Store(ABC):
    """Threads may share one."""

    def __init__(self) -> None:
        self._read: list[pa.Table] = []
        self._count = 0
        self._reading = threading.Lock()

    @abstractmethod
    def record(self) -> Record: ...

    @abstractmethod
    def status(self) -> dict[str, Any]: ...

    @abstractmethod
    def pause(self, generation: int) -> None:
        """Wait a moment, in which a generation after this one may arrive."""

    @abstractmethod
    def _newer(self, count: int, generation: int) -> Iterator[pa.Table]:
        """What follows the first `count` individuals, which fill the generations before this one."""

    def table(self) -> pa.Table:
        """Everyone so far. Only what is new since the last call is read."""
        with self._reading:
            generation = self._read[-1]["generation"][-1].as_py() + 1 if self._read else 0
            for part in self._newer(self._count, generation):
                if part["id"][0].as_py() != self._count:
                    raise InputError(f"the run has lost the individuals from id {self._count} on")
                self._count += len(part)
                # Following a run would otherwise leave a chunk for every generation.
                if self._read and len(part) + len(self._read[-1]) <= 1_000:
                    part = pa.concat_tables([self._read.pop(), part]).combine_chunks()
                self._read.append(part)
            if self._read:
                return pa.concat_tables(self._read)
        return individuals.schema(self.record().config, []).empty_table()

    def parents(self) -> Ids:
        return parents_in(self.table())

    def rows(self, ids: Ids) -> pa.Table:
        return self.table().take(ids)

    def best(self) -> Row | None:
        return individuals.best_row(self.table())


def parents_in(table: pa.Table) -> Ids:
    parents: Ids = table["parent_id"].fill_null(NOBODY).to_numpy()
    return parents


class FolderStore(Store):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._run = RunFolder(path)

    def record(self) -> Record:
        record = RunFolder(self._run.path).record
        if record.id != self._run.record.id:
            raise InputError(f"{self._run.path} now holds another run")
        return record

    def status(self) -> dict[str, Any]:
        self.record()
        return status(self._run)

    def pause(self, generation: int) -> None:
        time.sleep(_POLL_SECONDS)

    def _newer(self, count: int, generation: int) -> Iterator[pa.Table]:
        self.record()
        return individuals.blocks(self._run, generation)


class Server:
    """A Redis server, and the runs that it holds."""

    def __init__(self, url: str) -> None:
        self._client = connect(url)
        self.name = f"Redis at {without_password(url)}"

    @contextmanager
    def client(self) -> Iterator[Any]:
        try:
            yield self._client
        except (redis.RedisError, OSError) as error:
            raise InputError(f"{self.name} cannot be read: {error}") from error

    def statuses(self, ids: Sequence[str] | None = None) -> list[dict[str, Any]]:
        """Of those of these runs that are there; by default of all, by name."""
        with self.client() as client:
            ids = [key.decode() for key in client.hkeys(RUNS)] if ids is None else ids
            trip = client.pipeline(transaction=False)
            for keys in map(Keys.of, ids):
                # In this order, a run that ends between the two is not taken for interrupted.
                trip.exists(keys.alive).hmget(keys.run, "status", "generation")
            answers = trip.execute()
        found = []
        for alive, (described, generation) in zip(answers[::2], answers[1::2], strict=True):
            if described:
                # The description may be ahead of the rows; `generation` is what can be queried.
                found.append(json.loads(described) | {"generation": generation and int(generation)})
                if found[-1]["state"] == "running" and not alive:
                    found[-1] |= {"state": "interrupted", "writer": None}
        return sorted(found, key=lambda run: (run["name"], run["id"]))

    def find(self, run: str) -> str:
        """The id of a run, given that id, its name or its folder."""
        held = self.statuses()
        ids = [other["id"] for other in held]
        named = [run] if run in ids else [other["id"] for other in held if other["name"] == run]
        if len(named) > 1:
            raise InputError(f"{self.name} holds several runs named {run}; give an id: {', '.join(named)}")
        if named:
            return str(named[0])
        if RunFolder.exists(Path(run)) and (own := RunFolder(Path(run)).record.id) in ids:
            return own
        raise InputError(f"{self.name} holds no run {run}; `evoctl runs` lists its {len(held)}")


class RedisStore(Store):
    """Walks fetch the parent ids, 8 bytes each, and then only the rows that they found."""

    def __init__(self, server: Server, run: str) -> None:
        super().__init__()
        self._server = server
        self._id = server.find(run)
        self._keys = Keys.of(self._id)

    def record(self) -> Record:
        try:
            return Record.model_validate_json(self._field("record") or self._gone())
        except ValidationError as error:
            raise InputError(f"the run {self._id} is from a newer version: upgrade evo-ecology") from error

    def status(self) -> dict[str, Any]:
        return (self._server.statuses([self._id]) or self._gone())[0]

    def pause(self, generation: int) -> None:
        with self._server.client() as client:
            client.xread(
                {self._keys.events: f"{generation}-1" if generation >= 0 else "0-0"}, count=1, block=500
            )

    def parents(self) -> Ids:
        with self._server.client() as client:
            trip = client.pipeline().get(self._keys.parents).hmget(self._keys.run, "record", "count")
            parents, (record, count) = trip.execute()
        if not record or len(parents or b"") != 8 * int(count or 0):
            self._gone()
        return np.frombuffer(parents or b"", "<i8").astype(np.int64, copy=False)

    def rows(self, ids: Ids) -> pa.Table:
        if not len(ids):
            return individuals.schema(self.record().config, []).empty_table()
        with self._server.client() as client:
            trip = client.pipeline(transaction=False).hget(self._keys.run, "schema")
            for first in range(0, len(ids), _ROWS_PER_COMMAND):
                trip.hmget(self._keys.rows, ids[first : first + _ROWS_PER_COMMAND].tolist())
            schema, *batches = trip.execute()
        lines = [line for batch in batches for line in batch]
        if schema is None or None in lines:
            self._gone()
        typed = pyarrow.json.ParseOptions(explicit_schema=pa.ipc.read_schema(pa.py_buffer(schema)))
        return pyarrow.json.read_json(pa.BufferReader(b"\n".join(lines)), parse_options=typed)

    def best(self) -> Row | None:
        if not (best := self._field("best")):
            self.status()
            return None
        row: Row = self.rows(np.array([int(best)])).to_pylist()[0]
        return row

    def _newer(self, count: int, generation: int) -> Iterator[pa.Table]:
        end = int(self._field("count") or 0)
        # Joined before they are handed on, as a trip may end within a generation.
        trips = [np.arange(a, min(a + _ROWS_PER_TRIP, end)) for a in range(count, end, _ROWS_PER_TRIP)]
        if trips:
            yield pa.concat_tables(map(self.rows, trips))

    def _field(self, name: str) -> bytes | None:
        with self._server.client() as client:
            value: bytes | None = client.hget(self._keys.run, name)
        return value

    def _gone(self) -> Any:
        raise InputError(
            f"{self._server.name} has lost all or part of the run {self._id}; "
            "`evoctl verify --rebuild-redis` restores it from its folder"
        )
