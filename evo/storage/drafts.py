"""Making a new folder whole or not at all: it is filled as a local draft, and then moved into place."""

import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ecology import InputError
from evo.storage.folder import WRITERS, sync
from evo.storage.record import Record
from evo.storage.run import DATA, RECORD, TABLE, WEIGHTS, StoredRun

_DRAFT = ".draft-"
# A folder that holds nothing else is empty.
_IGNORED = (_DRAFT, "lost+found")


def check_vacant(out: Path) -> None:
    if StoredRun.exists(out):
        raise InputError(
            f"{out} already holds a run: go on with `evoctl resume {out}`, or choose another --out"
        )
    if out.exists() and (not out.is_dir() or not all(e.name.startswith(_IGNORED) for e in out.iterdir())):
        raise InputError(f"{out} already holds something: choose a new or empty folder")


@contextmanager
def new_folder(out: Path, last: str) -> Iterator[Path]:
    """A draft to fill, which then becomes `out`. Nobody sees the file `last` there without all the rest."""
    check_vacant(out)
    target = out.resolve()
    draft = next(p for p in (target, *target.parents) if p.exists()) / f"{_DRAFT}{uuid.uuid4().hex}"
    try:
        draft.mkdir()
        yield draft
        for path in (*draft.rglob("*"), draft):
            sync(path)
        check_vacant(out)
        if target.exists():  # It may be a mount point, or somebody's working folder.
            # Folders go first: of two drafts that race, the later cannot replace a folder that has contents.
            for entry in sorted(draft.iterdir(), key=lambda e: (e.name == last, e.is_file(), e.name)):
                entry.rename(target / entry.name)
            sync(target)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(target)
            sync(target.parent)
    except OSError as error:
        raise InputError(f"cannot create {out}: {error.strerror or error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def new_run(out: Path, record: Record) -> Iterator[StoredRun]:
    """A draft of a run, whose files the block writes under its `path`. It then becomes `out`."""
    with new_folder(out, RECORD) as path:
        draft = StoredRun(path, record)
        for folder in (TABLE, WEIGHTS, DATA, WRITERS):
            (path / folder).mkdir()
        yield draft
        (path / RECORD).write_bytes(draft.record.encoded())


def discard(run: StoredRun) -> None:
    """Undo `new_run`, but for the folder itself."""
    (run.path / RECORD).unlink()
    for entry in run.path.iterdir():
        if not entry.name.startswith(_IGNORED):
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)
