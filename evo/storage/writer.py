"""Changes to a run folder, fenced by the writer's epoch.

Each epoch has a desk, `writers/EPOCH/`. Every change is a rename from the desk or onto it, and a new writer
removes the old desks. So a process from an old epoch fails in the very call that would have made its change:
there is no moment between a check and an act at which it could have been suspended.
"""

import errno
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from evo.errors import Fenced, RunFailed, WorkerFault
from evo.storage.folder import RunFolder, sync


class Writer:
    def __init__(self, run: RunFolder, epoch: int) -> None:
        self.run = run
        self.epoch = epoch
        self.desk = run.writers / str(epoch)

    def put(self, target: Path, contents: bytes | Callable[[Path], None]) -> None:
        """Create or replace a file whole. Its name is durable once its folder has been synced."""
        with self._scratch(target) as scratch:
            if callable(contents):
                contents(scratch)
            else:
                scratch.write_bytes(contents)
            sync(scratch)
            scratch.replace(target)

    def commit(self, target: Path, contents: bytes) -> None:
        """Create or replace a file whole, and durably."""
        self.put(target, contents)
        self.sync(target.parent)

    def amend(self, **fields: object) -> None:
        """Change the run's record."""
        self.run.record = self.run.record.model_copy(update=fields)
        self.commit(self.run.record_file, self.run.record.encoded())

    def make_folder(self, target: Path) -> None:
        with self._scratch(target) as scratch:
            scratch.mkdir()
            scratch.rename(target)

    def remove(self, target: Path) -> None:
        """Delete a file or a folder."""
        with self._scratch(target) as scratch:
            target.rename(scratch)

    def sync(self, folder: Path) -> None:
        with self._scratch(folder):
            sync(folder)

    def notice(self, message: str) -> None:
        """Tell whoever follows the run. A notice is not worth failing for."""
        if self.desk.exists():
            with suppress(OSError), self.run.log.open("a", encoding="utf-8") as log:
                log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}\n")

    @contextmanager
    def _scratch(self, target: Path) -> Iterator[Path]:
        scratch = self.desk / f"scratch-{uuid.uuid4().hex}"
        try:
            yield scratch
        except Exception as error:  # safetensors reports the file system's errors as its own.
            if not self.desk.exists():
                raise Fenced from error
            raise write_failure(target, error) from error
        finally:
            if scratch.is_dir():
                shutil.rmtree(scratch, ignore_errors=True)
            else:
                with suppress(OSError):
                    scratch.unlink()


def write_failure(target: Path, error: Exception) -> RunFailed:
    kind = WorkerFault if getattr(error, "errno", None) in (errno.ESTALE, errno.EIO) else RunFailed
    return kind(f"cannot write {target}: {'the disk is full' if 'No space left' in str(error) else error}")
