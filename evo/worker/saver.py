"""Writing a worker's checkpoints behind its training: large ones each by itself, and small ones together."""

from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import torch

from evo.engine.births import Birth, Stored
from evo.errors import WorkerFault
from evo.storage.run import weights_name
from evo.storage.weights import Checkpoint
from evo.storage.writer import Writer
from evo.worker.device import on_host

_SMALL_BYTES = 2**18
_THREADS = 4
"""A sync mostly waits, and the disk can merge several."""

Write = Future[dict[int, Stored]]
"""What has been stored, by ticket."""


@dataclass
class _Job:
    checkpoints: list[tuple[Birth, Checkpoint]] = field(default_factory=list)
    write: Write = field(default_factory=Future)

    def end(self, task: Future[dict[int, Stored]]) -> None:
        self.checkpoints.clear()
        if task.cancelled():
            self.write.cancel()
        elif task.exception():
            self.write.set_exception(task.exception())
        else:
            self.write.set_result(task.result())


class Saver:
    def __init__(self, writer: Writer, threads: Executor | None = None) -> None:
        self._writer = writer
        self._threads = threads or ThreadPoolExecutor(_THREADS, "saver")
        self._small = _Job()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def save(self, birth: Birth, checkpoint: Checkpoint) -> Write:
        """The checkpoint may lie on any device. The write of a small one begins with the next `flush`."""
        job = self._small if checkpoint.nbytes < _SMALL_BYTES else _Job()
        job.checkpoints.append((birth, checkpoint))
        if job is not self._small:
            self._start(job)
        return job.write

    def flush(self) -> None:
        if self._small.checkpoints:
            job, self._small = self._small, _Job()
            self._start(job)

    def _start(self, job: _Job) -> None:
        self._threads.submit(self._write, job.checkpoints).add_done_callback(job.end)

    def _write(self, checkpoints: list[tuple[Birth, Checkpoint]]) -> dict[int, Stored]:
        try:
            hosted = [(birth, on_host(checkpoint)) for birth, checkpoint in checkpoints]
        except torch.AcceleratorError as error:
            raise WorkerFault(f"a checkpoint could not be copied from the device: {error}") from error
        files = {self._name(birth, checkpoint): checkpoint for birth, checkpoint in hosted}
        if hosted[0][1].nbytes < _SMALL_BYTES:
            self._writer.store.create_all({name: checkpoint.encoded() for name, checkpoint in files.items()})
        else:
            for name, checkpoint in files.items():
                self._writer.store.create(name, checkpoint.write)
        return {birth.ticket: Stored(checkpoint.sha256, checkpoint.has_nan) for birth, checkpoint in hosted}

    def _name(self, birth: Birth, checkpoint: Checkpoint) -> str:
        if birth.role == "base":
            return self._writer.run.record.base
        return weights_name(birth.generation, birth.slot, checkpoint.sha256)
