"""How an organism refers to data outside its run: by `evo.outside`, by a memory map, or by a bare path."""

import os
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath

import numpy as np
import torch
from pydantic import BaseModel

from ecology import InputError
from evo.errors import RunFailed, warn
from evo.storage import outside as stored
from evo.storage.arrays import ARRAYS
from evo.storage.outside import Contents, Entry, Mapped

_MOST_BYTES_GUESSED = 2**30
"""A larger file or folder that is not declared is not hashed, so any new stamp counts as a change."""


class References:
    """Those that one call of `prepare` makes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._declared: dict[Path, set[str]] = {}
        self._guessed: set[Path] = set()
        self.arrays: dict[str, Mapped] = {}

    def declare(self, given: str | os.PathLike[str]) -> Path:
        path = stored.absolute(given)
        if not path.exists():
            raise InputError(f"evo.outside() finds nothing at {path}")
        if self._folder.is_relative_to(path.resolve()):
            raise InputError(f"{path} holds the run itself, so it cannot stay as it is: name the data alone")
        if not path.resolve().is_relative_to(self._folder):  # The run has its own files already.
            self._declared.setdefault(path, set()).update([os.fspath(given)] * (Path(given) != path))
        return path

    def guess(self, values: Iterable[object]) -> None:
        """Note the files and folders among these values, and those that their lists and tables hold."""
        for value in values:
            if isinstance(value, dict | list | tuple):
                self.guess(value.values() if isinstance(value, dict) else value)
            elif isinstance(value, BaseModel):
                self.guess(dict(value).values())
            elif isinstance(value, Path) or (isinstance(value, str) and _is_a_path(value)):
                self._guessed.add(stored.absolute(value))

    def holds(self, path: str | PurePath) -> bool:
        text = os.fspath(path)
        return any(text == str(root) or text.startswith(f"{root}{os.sep}") for root in self._declared)

    def mapped(self, value: object) -> Mapped | None:
        """Return where a memory map, or a view of one, lies in its file. Any other value has no place."""
        if isinstance(value, torch.Tensor) and (file := _mapped_file(value)):
            warn(
                f"a tensor that is mapped from {file} is copied into the run: keep it as a NumPy memory map, "
                "and make tensors of its batches"
            )
        if not (isinstance(value, np.ndarray) and value.size and type(value) in (np.ndarray, np.memmap)):
            return None
        whole = _whole(value)
        if not (isinstance(whole, np.memmap) and whole.mode):
            return None
        if whole.mode == "c" or not (whole.filename and Path(whole.filename).exists()):
            cause = 'its mode "c" keeps changes from the file' if whole.mode == "c" else "its file is gone"
            warn(f"a memory map of {value.nbytes:,} bytes is copied into the run, as {cause}")
            return None
        whole.flush()
        path = Path(whole.filename)
        is_own = path.resolve().is_relative_to(self._folder)
        if not (is_own or self.holds(path)):
            self.declare(path)
        return Mapped(
            path=str(path.resolve().relative_to(self._folder) if is_own else path),
            offset=whole.offset + value.ctypes.data - whole.ctypes.data,
            dtype=np.lib.format.dtype_to_descr(value.dtype),
            shape=value.shape,
            strides=value.strides,
        )

    def write(self) -> None:
        entries = {
            str(path): Entry(
                stamp=stored.stamp_of(path), sha256=stored.sha256_of(path), spellings=tuple(sorted(names))
            )
            for path, names in sorted(self._declared.items())
        }
        for path in sorted(self._guessed):
            real = path.resolve()
            if self.holds(path) or real.is_relative_to(self._folder) or self._folder.is_relative_to(real):
                continue
            with suppress(OSError):  # Then no birth can read it either.
                if size := sum(file.stat().st_size for file in stored.files_in(path)):  # Outputs begin empty.
                    sha256 = stored.sha256_of(path) if size <= _MOST_BYTES_GUESSED else ""
                    entries[str(path)] = Entry(stamp=stored.stamp_of(path), sha256=sha256, is_declared=False)
        if entries or self.arrays:
            contents = Contents(entries=entries, arrays=self.arrays)
            (self._folder / stored.FILE).write_text(contents.model_dump_json(indent=2))


class _Process:
    """What `outside` answers from. It is the process's, so that a user's threads see it too."""

    preparing: References | None = None
    folder: Path | None = None
    """The data folder of the organism that was made last."""


@contextmanager
def collecting(folder: Path) -> Iterator[References]:
    _Process.preparing = references = References(folder)
    try:
        yield references
    finally:
        _Process.preparing = None
    references.write()
    stored.follow(folder, {})


def use(folder: Path) -> None:
    """Have `outside` answer for this data folder."""
    _Process.folder = folder


def check(folder: Path, known: Container[str]) -> list[str]:
    """Raise RunFailed if a declared file is no longer as it was, and return the new warnings of others."""
    references = stored.of(folder)
    for problem in references.problems():
        raise RunFailed(problem)
    return list(references.doubts(known))


def outside(path: str | os.PathLike[str]) -> Path:
    """Return where a file or folder that the run does not copy is now.

    In `prepare`, this makes the run refer to it. Later it raises RunFailed if it has changed or is gone.
    """
    if _Process.preparing:
        return _Process.preparing.declare(path)
    if not (_Process.folder and (_Process.folder / ARRAYS).exists()):  # No run has been prepared yet.
        return Path(path)
    references = stored.of(_Process.folder)
    if found := references.find(path):
        if problem := references.problem(found[0]):
            raise RunFailed(problem)  # It is no individual's fault, so it must not be recorded as one's.
        return references.place(found[0]) / found[1]
    raise InputError(
        f"the run does not refer to {path}: name it in [task], or call evo.outside() in prepare()"
    )


def pickled(value: object) -> tuple[str, bytes] | None:
    """Return what stands for a memory map or an outside path among the things that `prepare` has set."""
    if not (references := _Process.preparing):
        return None
    # In bytes, as a pickler would ask again about a text within the answer.
    if (type(value) is str or isinstance(value, Path)) and references.holds(value):
        return "text" if isinstance(value, str) else "path", os.fsencode(value)
    mapped = references.mapped(value)
    return ("array", mapped.model_dump_json().encode()) if mapped else None


def unpickled(folder: Path, reference: tuple[str, bytes]) -> object:
    references, (kind, encoded) = stored.of(folder), reference
    if kind == "array":
        return references.array(Mapped.model_validate_json(encoded))
    found = references.find(os.fsdecode(encoded))
    assert found is not None
    path = references.place(found[0]) / found[1]
    return str(path) if kind == "text" else path


def is_mapped(array: object) -> bool:
    """Return whether it is a memory map that cannot be written to, and so need not be watched for changes."""
    return (
        isinstance(array, np.ndarray) and isinstance(_whole(array), np.memmap) and not array.flags.writeable
    )


def _is_a_path(text: str) -> bool:
    """A word such as "train" may be a folder's name by chance, so a folder must have a slash."""
    return os.path.isfile(text) or (os.sep in text and os.path.isdir(text))  # noqa: PTH112, PTH113


def _whole(array: np.ndarray) -> np.ndarray:
    """Return the array that this one is a view of."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _mapped_file(tensor: torch.Tensor) -> str | None:
    """torch does not remember where a tensor's memory came from, but Linux does."""
    if not (tensor.is_cpu and tensor.layout == torch.strided and tensor.nbytes >= 2**20):
        return None
    with suppress(OSError):
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            span, *_, name = line.split(maxsplit=5)
            start, end = (int(address, 16) for address in span.split("-"))
            if start <= tensor.data_ptr() < end and Path(name).is_absolute() and Path(name).is_file():
                return name
    return None
