"""Writing a worker's checkpoints behind its training: large ones each by itself, small ones together."""

import os
import sys
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from evo.engine.births import Birth, Stored
from evo.storage.run import weights_name
from evo.storage.weights import Checkpoint
from evo.storage.writer import Writer

LARGE_BYTES = 2**24
_SMALL_BYTES = 2**18
"""A smaller checkpoint is encoded at once. In another thread, taking turns at the interpreter costs more."""
# A sync mostly waits, and the disk can merge several.
_SAVERS = 4

Write = Future[dict[int, Stored]]
"""By ticket."""


@dataclass
class _Group:
    files: dict[str, bytes] = field(default_factory=dict)
    stored: dict[int, Stored] = field(default_factory=dict)
    write: Write = field(default_factory=Future)

    def end(self, job: Future[None]) -> None:
        if job.cancelled():
            self.write.cancel()
        elif error := job.exception():
            self.write.set_exception(error)
        else:
            self.write.set_result(self.stored)


class Saver:
    def __init__(self, writer: Writer, threads: Executor | None = None) -> None:
        """`threads` write all but the large checkpoints."""
        self._writer = writer
        self._threads = threads or ThreadPoolExecutor(_SAVERS, "saver")
        self._large_threads = ThreadPoolExecutor(_SAVERS, "saver", give_way)
        self._group = _Group()

    def close(self) -> None:
        for threads in (self._threads, self._large_threads):
            threads.shutdown(cancel_futures=True)

    def save(self, birth: Birth, checkpoint: Checkpoint) -> Write:
        """The write of a small checkpoint begins with the next `send`."""
        if is_small(checkpoint):
            self._group.files[self._name(birth, checkpoint)] = checkpoint.encoded()
            self._group.stored[birth.ticket] = as_stored(checkpoint)
            return self._group.write
        threads = self._threads if checkpoint.nbytes < LARGE_BYTES else self._large_threads
        return threads.submit(self._write, birth, checkpoint)

    def send(self) -> None:
        if self._group.files:
            group, self._group = self._group, _Group()
            self._threads.submit(self._writer.store.create_all, group.files).add_done_callback(group.end)

    def _write(self, birth: Birth, checkpoint: Checkpoint) -> dict[int, Stored]:
        self._writer.store.create(self._name(birth, checkpoint), checkpoint.write)
        return {birth.ticket: as_stored(checkpoint)}

    def _name(self, birth: Birth, checkpoint: Checkpoint) -> str:
        if birth.role == "base":
            return self._writer.run.record.base
        return weights_name(birth.generation, birth.slot, checkpoint.sha256)


def as_stored(checkpoint: Checkpoint) -> Stored:
    return Stored(checkpoint.sha256, checkpoint.has_nan)


def is_small(checkpoint: Checkpoint) -> bool:
    return checkpoint.nbytes < _SMALL_BYTES


def give_way() -> None:
    """Hashing a large checkpoint should not take the core that the next birth is starting on.

    Small ones are mostly Python, and a thread that gives way while it holds the interpreter stops all others.
    """
    if sys.platform == "linux":  # Elsewhere this would apply to the whole process.
        os.nice(10)
