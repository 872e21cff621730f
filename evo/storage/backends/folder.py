"""The store that is a folder."""

import os
import shutil
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import pyarrow as pa

from ecology.writing import write_whole
from evo.storage.backends.folder_lease import FolderKeeper
from evo.storage.backends.folder_writer import FolderWriter


class FolderStore:
    poll_seconds = 0.5

    def __init__(self, root: Path) -> None:
        self._root = root

    def exists(self, name: str) -> bool:
        return (self._root / name).exists()

    def list(self, prefix: str, start: str = "") -> list[str]:
        try:
            return sorted(path.name for path in (self._root / prefix).iterdir() if path.name >= start)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def sizes(self, prefix: str) -> dict[str, int]:
        found = {}
        for path in (self._root / prefix).rglob("*"):
            with suppress(FileNotFoundError):  # A live run prunes.
                if not path.is_dir():
                    found[path.relative_to(self._root).as_posix()] = path.stat().st_size
        return found

    def open(self, name: str) -> pa.NativeFile:
        return pa.OSFile(os.fsencode(self._root / name))

    def local(self, name: str) -> Path:
        return self._root / name

    def fetched(self, name: str) -> AbstractContextManager[Path]:
        return nullcontext(self._root / name)

    def put(self, name: str, contents: bytes) -> None:
        write_whole(self._root / name, [contents])

    def remove(self, name: str) -> None:
        path = self._root / name
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

    def wait_out_outages(self, seconds: float) -> None:
        """A file system does its own waiting."""

    def free_bytes(self) -> float:
        return shutil.disk_usage(self._root).free

    def keeper(self) -> FolderKeeper:
        return FolderKeeper(self._root)

    def writer(self, epoch: int) -> FolderWriter:
        return FolderWriter(self._root, epoch)
