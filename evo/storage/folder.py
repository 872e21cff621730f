"""A run folder: where each thing lies, what defines the run, and how a new folder comes to be."""

import json
import os
import platform
import re
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, ValidationError

import ecology
from ecology import InputError
from evo.config import Config
from evo.settings import Settings

FORMAT = 1
_RECORD = "run.json"
_ARRAYS = "arrays.npz"
_DRAFT = ".draft-"
# A folder that holds nothing else is empty.
_IGNORED = (_DRAFT, "lost+found")


def library_versions() -> dict[str, str]:
    """The versions on which a run's exact bits depend."""
    versions = {"python": platform.python_version()}
    for package in ("evo-ecology", "torch", "numpy", "transformers"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


class Origin(Settings):
    """Where a fork branched. The settings in `config` governed the generations before it."""

    id: str
    name: str
    generation: int
    config: Config


class Record(Settings):
    """The contents of run.json."""

    format: int = FORMAT
    id: str = Field(default_factory=lambda: uuid.uuid4().hex[:16])
    created: float = Field(default_factory=time.time)
    versions: dict[str, str] = Field(default_factory=library_versions)
    device: str | None = None
    """The kind that it last trained on: "cpu" or "cuda"."""
    corpus_sha256: str | None = None
    """Of the corpus's files, so that runs on different texts are not taken for replicates."""
    origins: tuple[Origin, ...] = ()
    """For a fork: the runs that it descends from, oldest first."""
    config: Config

    def selection_config(self, generation: int) -> Config:
        """The settings under which this generation's children were drawn."""
        return next((origin.config for origin in self.origins if generation < origin.generation), self.config)

    def encoded(self) -> bytes:
        return self.model_dump_json(indent=2).encode()


class RunFolder:
    def __init__(self, path: Path, record: Record | None = None) -> None:
        """Open a run. `record` is for a folder that is still being made."""
        self.path = path.resolve()
        self.name = self.path.name
        self.record_file = self.path / _RECORD
        self.individuals = self.path / "individuals"
        self.weights = self.path / "weights"
        self.base_weights = self.weights / "base.safetensors"
        self.data = self.path / "data"
        self.code = self.path / "code"
        self.ecology_file = self.path / "ecology.json"
        self.calibration_file = self.path / "calibration.json"
        self.writers = self.path / "writers"
        self.log = self.path / "events.log"
        self.driver_log = self.path / "driver.log"
        self.record = record or self._read_record(path)

    @property
    def config(self) -> Config:
        return self.record.config

    @staticmethod
    def exists(path: Path) -> bool:
        return (path / _RECORD).is_file()

    def discard(self) -> None:
        """Undo `new_run`, but for the folder itself."""
        self.record_file.unlink()
        for entry in self.path.iterdir():
            if not entry.name.startswith(_IGNORED):
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()

    def holds(self, path: Path) -> bool:
        """Whether the run depends on this file."""
        files = self.record_file, self.ecology_file, self.calibration_file
        folders = self.individuals, self.weights, self.data, self.code, self.writers
        return any(path.resolve().is_relative_to(own) for own in (*files, *folders))

    def _read_record(self, as_typed: Path) -> Record:
        if not self.exists(self.path):
            cause = f"it has no {_RECORD}" if self.path.exists() else "there is no such folder"
            if inner := min(as_typed.glob(f"[!.]*/{_RECORD}"), default=None):
                cause = f"it holds runs, such as {inner.parent}; `evoctl compare` takes them together"
            raise InputError(f"{as_typed} is not a run: {cause}")
        try:
            fields = json.loads(self.record_file.read_bytes())
            if (found := fields["format"]) <= FORMAT:
                return Record.model_validate(fields)
        except (OSError, ValueError, ValidationError, KeyError, TypeError) as error:
            raise InputError(f"{as_typed / _RECORD} cannot be read: {error}") from error
        raise InputError(
            f"{as_typed} is in format {found}, and this version reads up to format {FORMAT}: "
            "upgrade evo-ecology"
        )

    def generation_weights(self, generation: int) -> Path:
        return self.weights / f"{generation:07d}"

    def weights_file(self, generation: int, slot: int, sha256: str) -> Path:
        # With the hash in the name, a repeated birth that came out differently cannot replace this one.
        return self.generation_weights(generation) / f"{slot:05d}-{sha256[:16]}.safetensors"

    def weights_of(self, row: Mapping[str, Any]) -> Path:
        return self.weights_file(row["generation"], row["slot"], row["weights_sha256"])

    def ecology(self) -> ecology.Ecology:
        return ecology.load(self.ecology_file)

    def notices(self, offset: int = 0) -> tuple[list[str], int]:
        """The notices from this offset in the log on, without their times, and the offset after them."""
        if not self.log.exists():
            return [], offset
        with self.log.open("rb") as log:
            log.seek(offset)
            written = log.read()
        whole = written[: written.rfind(b"\n") + 1]
        found = re.findall(r"(?m)^[\d-]{10} [\d:]{8} (.*)", whole.decode(errors="replace"))
        return found, offset + len(whole)

    def tau(self) -> float | None:
        """The distance up to which two worlds count as one, if it is given or has been calibrated."""
        if self.config.ecology.tau is not None or not self.calibration_file.exists():
            return self.config.ecology.tau
        try:
            return float(json.loads(self.calibration_file.read_bytes())["tau"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self.calibration_file} is damaged: delete it, and `resume` calibrates again"
            ) from error


def check_vacant(out: Path) -> None:
    if RunFolder.exists(out):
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
def new_run(out: Path, record: Record) -> Iterator[RunFolder]:
    with new_folder(out, _RECORD) as path:
        draft = RunFolder(path, record)
        for folder in (draft.individuals, draft.weights, draft.data, draft.writers):
            folder.mkdir()
        yield draft
        draft.record_file.write_bytes(draft.record.encoded())


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)


def write_arrays(folder: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    np.savez(folder / _ARRAYS, allow_pickle=False, **arrays)


def read_arrays(folder: Path) -> dict[str, NDArray[Any]]:
    try:
        with np.load(folder / _ARRAYS) as arrays:
            return dict(arrays)
    except (OSError, ValueError, EOFError, BadZipFile) as error:
        raise InputError(f"{folder / _ARRAYS} is damaged: {error}") from error


def sync(path: Path) -> None:
    """Make a file's contents, or a folder's list of names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
