"""A store over a run that is only read: what is written goes to a scratch folder."""

import copy
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from evo.storage.folder import FolderStore, epoch_folder
from evo.storage.run import SHARED, StoredRun
from evo.storage.store import Store, StoreWriter
from evo.storage.writer import Writer


class Overlay:
    def __init__(self, below: Store, scratch: Store) -> None:
        self._below, self._scratch = below, scratch

    def exists(self, name: str) -> bool:
        return self._holder(name).exists(name)

    def list(self, prefix: str) -> list[str]:
        return sorted({*self._below.list(prefix), *self._scratch.list(prefix)})

    def open(self, name: str) -> pa.NativeFile:
        return self._holder(name).open(name)

    def local(self, name: str) -> Path:
        return self._holder(name).local(name)

    def free_bytes(self) -> float:
        return self._scratch.free_bytes()

    def writer(self, epoch: int) -> StoreWriter:
        return self._scratch.writer(epoch)

    def _holder(self, name: str) -> Store:
        return self._scratch if self._scratch.exists(name) else self._below


@contextmanager
def scratch_writer(run: StoredRun) -> Iterator[Writer]:
    """A writer whose run is this one with its own changes on top. They last as long as the block."""
    with tempfile.TemporaryDirectory(prefix="evo-scratch-") as folder:
        epoch_folder(Path(folder), 0).mkdir(parents=True)
        Path(folder, SHARED).mkdir(parents=True)  # A worker flushes it, wherever its file lies.
        overlaid = copy.copy(run)
        overlaid.store = Overlay(run.store, FolderStore(Path(folder)))
        yield Writer(overlaid, epoch=0)
