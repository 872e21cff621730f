"""Writing many small files behind the training.

After each call to the system, a thread must take the interpreter from the training again, which costs more
than the call. So the calls of a whole batch are made from C, if the package was installed with a compiler.
"""

import ctypes
import errno
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack

from evo import compiled

_MOST_OPEN = 32
"""Files, in each thread. macOS lets a process open 256."""


def library() -> ctypes.CDLL | None:
    return compiled.library("evo.storage._small_files")


def write_synced(paths: Sequence[str], contents: Sequence[bytes]) -> None:
    """Several are on their way to the disk before the first is synced, and so share one wait for it."""
    for first in range(0, len(paths), _MOST_OPEN):
        part = slice(first, first + _MOST_OPEN)
        _write_together(paths[part], contents[part])


def rename_all(sources: Sequence[str], targets: Sequence[str]) -> int:
    """Returns how many came before the first whose file or folder is not there. Other errors are raised."""
    if loaded := library():
        error = ctypes.c_int()
        done: int = loaded.rename_all(len(sources), _paths(sources), _paths(targets), ctypes.byref(error))
        if error.value not in (0, errno.ENOENT):
            raise OSError(error.value, os.strerror(error.value), sources[done], None, targets[done])
        return done
    for done, (source, target) in enumerate(zip(sources, targets, strict=True)):
        try:
            os.replace(source, target)  # noqa: PTH105
        except FileNotFoundError:
            return done
    return len(sources)


def _write_together(paths: Sequence[str], contents: Sequence[bytes]) -> None:
    if loaded := library():
        sizes = (ctypes.c_size_t * len(contents))(*map(len, contents))
        if error := loaded.write_synced(len(paths), _paths(paths), _pointers(contents), sizes):
            raise OSError(error, os.strerror(error))
        return
    with ExitStack() as closing:
        descriptors = []
        for path, own in zip(paths, contents, strict=True):
            descriptors.append(descriptor := os.open(path, os.O_WRONLY | os.O_CREAT, 0o666))
            closing.callback(os.close, descriptor)
            _begin_writing(descriptor, own)
        for descriptor in descriptors:
            os.fsync(descriptor)


def _begin_writing(descriptor: int, contents: bytes) -> None:
    while contents:
        contents = contents[os.write(descriptor, contents) :]
    if sys.platform == "linux":  # There, this starts the disk's work and does not wait for it.
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def _paths(paths: Iterable[str]) -> ctypes.Array[ctypes.c_char_p]:
    return _pointers([os.fsencode(path) for path in paths])


def _pointers(values: Sequence[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(values))(*values)
