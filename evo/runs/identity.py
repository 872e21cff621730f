"""What makes two runs the same experiment beyond their configs: their code, and the files that they read."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from evo.config import Config
from evo.corpora.files import digest
from evo.corpora.mixtures import CorpusSettings
from evo.organisms import fingerprint, loading
from evo.organisms.huggingface.settings import HuggingFaceSettings
from evo.organisms.package import Packed
from evo.settings import Settings
from evo.storage import code
from evo.storage.record import Stretch
from evo.storage.run import StoredRun, runs_under

# Beyond this much, a file counts by its name and size.
_MOST_BYTES_READ = 2**30


def other_code(run: StoredRun, stretch: Stretch, packed: Packed) -> list[str]:
    """The files, or the class, in which this code differs from a version that the run has."""
    files = code.read(run, stretch)
    class_sha256 = stretch.code_sha256
    if code.PICKLED_CLASS in files and class_sha256 is None:
        class_sha256 = fingerprint.digest(
            loading.stored(stretch.config.organism, run.store.local(stretch.code))
        )
    return fingerprint.differing(code.version(files, class_sha256), packed.version)


def task_files(config: Config, task: Settings) -> Iterable[Path]:
    """Return the files that a user's organism may read. A built-in one's corpus has its own hash."""
    if config.organism not in loading.BUILT_IN:
        return named_files(task)
    return [task.data] if isinstance(task, HuggingFaceSettings) and task.data else []


def corpus_sha256(task: Settings) -> str | None:
    return digest(task.corpus, task.worlds) if isinstance(task, CorpusSettings) and task.corpus else None


def named_files(settings: Settings) -> Iterator[Path]:
    """What a `[task]` table names: paths, and text that is the name of a file."""
    pending: list[object] = [settings]
    while pending:
        value = pending.pop()
        if isinstance(value, Settings | dict):
            pending += dict(value).values()
        elif isinstance(value, list | tuple):
            pending += value
        elif isinstance(value, Path) or (isinstance(value, str) and os.path.isfile(value)):  # noqa: PTH113
            yield Path(value)


def files_sha256(paths: Iterable[Path]) -> list[str]:
    """Return a digest for each file at or under these paths. Hidden files and runs are no input."""
    digests, read = [], 0
    for file in (file for path in paths for file in _files(path)):
        size = file.stat().st_size
        if read + size > _MOST_BYTES_READ or not os.access(file, os.R_OK):
            digests.append(f"{file.name} {size}")
            continue
        read += size
        with file.open("rb") as contents:
            digests.append(hashlib.file_digest(contents, "sha256").hexdigest())
    return digests


def joined_sha256(digests: Iterable[str]) -> str | None:
    text = " ".join(digests)
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest() if text else None


def _files(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    for folder, inner, names in os.walk(path):
        here = Path(folder)
        inner[:] = sorted(
            name
            for name in inner
            if not (
                name.startswith((".", "__pycache__"))
                or StoredRun.exists(here / name)
                or runs_under(here / name)
            )
        )
        yield from (here / name for name in sorted(names) if name[0] != "." and (here / name).is_file())
