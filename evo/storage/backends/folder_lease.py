"""The lease of a run in a folder. The highest epoch in `writers/` is the current one.

It is renewed by touching a file, which needs no free space.
"""

import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from evo.errors import RunFailed
from evo.storage.backends.folder_writer import FolderWriter, epoch_folder, write_failure
from evo.storage.backends.keeper import WRITERS, Ending, Holder, LeaseStatus

_HOLDER, _ENDING, _STOP = "holder.json", "ending.json", "stop"


class FolderKeeper:
    def __init__(self, root: Path) -> None:
        self._root = root

    def status(self) -> LeaseStatus:
        while epochs := self._epochs():
            folder = epoch_folder(self._root, max(epochs))
            try:
                ended = (folder / _ENDING).exists()
                return LeaseStatus(
                    epoch=max(epochs),
                    holder=Holder.model_validate_json((folder / _HOLDER).read_bytes()),
                    renewed=(folder / _HOLDER).stat().st_mtime,
                    ending=Ending.model_validate_json((folder / _ENDING).read_bytes()) if ended else None,
                )
            except (FileNotFoundError, ValueError):
                if epochs == self._epochs():  # Not a change of epoch: a power cut has emptied the files.
                    return LeaseStatus(epoch=max(epochs), ending=None)
        return LeaseStatus()

    def begin(self, epoch: int) -> bool:
        folder = epoch_folder(self._root, epoch)
        draft = folder.with_name(f"draft-{uuid.uuid4().hex}")
        try:
            draft.mkdir(parents=True)
            (draft / _HOLDER).write_text(Holder.this_process().model_dump_json())
            draft.rename(folder)  # Of two writers that race for an epoch, this fails for one.
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            if max(self._epochs(), default=0) < epoch:
                raise write_failure(folder.parent, error) from error
            return False
        if max(self._epochs()) != epoch:
            shutil.rmtree(folder, ignore_errors=True)
            return False
        for older in self._epochs():
            if older < epoch:
                FolderWriter(self._root, epoch).delete(f"{WRITERS}/{older}")
        return True

    def renew(self, epoch: int) -> bool:
        folder = epoch_folder(self._root, epoch)
        with suppress(OSError):  # If the folder is gone for good, the next write says so.
            os.utime(folder / _HOLDER)
            return (folder / _STOP).exists()
        return False

    def request_stop(self) -> None:
        with suppress(FileNotFoundError):  # The epoch has just changed; the caller asks until the run stops.
            (epoch_folder(self._root, self.status().epoch) / _STOP).touch()

    def end(self, epoch: int, ending: Ending) -> bool:
        try:
            if epoch_folder(self._root, epoch).exists() and self.begin(epoch + 1):
                epoch += 1
                name = f"{WRITERS}/{epoch}/{_ENDING}"
                FolderWriter(self._root, epoch).replace(name, ending.model_dump_json().encode())
                return True
        except RunFailed:
            # On a full disk the ending cannot be recorded. Lapsing at once leaves the run `interrupted`.
            with suppress(OSError):
                os.utime(epoch_folder(self._root, epoch) / _HOLDER, (0, 0))
        return False

    def _epochs(self) -> set[int]:
        with suppress(FileNotFoundError, NotADirectoryError):
            return {int(path.name) for path in (self._root / WRITERS).iterdir() if path.name.isdigit()}
        return set()
