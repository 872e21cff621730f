"""Committing a generation once its checkpoints are stored, while the next one trains."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial

import pyarrow as pa

from evo.engine.disk import Forecast
from evo.engine.dispatch import Attempt, Dispatcher
from evo.engine.futures import after
from evo.engine.rows import as_committed
from evo.engine.state import LoopState
from evo.engine.symptoms import Symptoms
from evo.errors import RunFailed
from evo.storage import individuals, retention, times
from evo.storage.run import TIMES, generation_weights
from evo.storage.writer import Writer

_TIMES_EVERY = 5.0
"""Seconds between writes of times.json, which would otherwise double the cost of a small commit."""


class Committer:
    """At most one generation is pending."""

    def __init__(self, writer: Writer, state: LoopState, dispatcher: Dispatcher, executor: Executor) -> None:
        """`state` is kept level with the commits. It may be read while none is pending."""
        self._writer, self._state, self._dispatcher = writer, state, dispatcher
        self._executor = executor
        self.on_commit: Callable[[], None] = lambda: None
        """Called in the loop's thread, before the generation's weights can be pruned."""
        self.forecast = Forecast(writer)
        self._appender = individuals.Appender(writer)
        self._pending: tuple[Sequence[Attempt], Future[None]] | None = None
        self._earlier_seconds = times.read(writer.run)
        self._times_written = time.monotonic()

    def begin(self, table: pa.Table, made: Sequence[Attempt], symptoms: Symptoms) -> None:
        assert self._pending is None
        commit = partial(self._commit, table, made, symptoms)
        self._pending = made, after({one.writes for one in made}, commit, self._executor)

    def finish_if_ready(self) -> None:
        if self._pending and self._pending[1].done():
            self.finish()

    def finish(self) -> None:
        """Wait for the pending commit. Raises CheckpointLost, or what the commit raised."""
        if self._pending:
            made, commit = self._pending
            self._dispatcher.await_stored(made)
            commit.exception()  # It is pending until it has ended, whatever interrupts this.
            self._pending = None
            commit.result()
            self.on_commit()

    def give_up(self) -> None:
        """The pending generation is not committed, unless all its checkpoints are stored already."""
        if self._pending and self._pending[1].cancel():
            self._pending = None
        self.finish()

    def write_times(self) -> None:
        self._times_written = time.monotonic()
        seconds = self._earlier_seconds + self._dispatcher.seconds()
        with suppress(RunFailed):  # Nothing depends on it.
            self._writer.store.replace(TIMES, seconds.model_dump_json().encode())

    def _commit(self, table: pa.Table, made: Sequence[Attempt], symptoms: Symptoms) -> None:
        writer, state, generation = self._writer, self._state, self._state.generation + 1
        stored = [one.stored for one in made]
        table = as_committed(table, [one.sha256 for one in stored])
        writer.store.flush(generation_weights(generation))
        strays = retention.strays(writer.run, table)
        self.forecast.measure(generation)
        self._appender.commit(generation, table)
        for message in symptoms.new(table, [one.outcome for one in made], stored):
            writer.warn(message)
        former_best = state.best["generation"] if state.best else generation
        state.add(table)
        expired = retention.expiring(writer.run.record, generation) | {former_best}
        for name in strays:
            writer.store.delete(name)
        retention.prune(writer, sorted(expired), generation, state.best)
        if time.monotonic() - self._times_written > _TIMES_EVERY:
            self.write_times()
