"""The store seam: named bytes. The rest of this package knows a run's names, and a store where they lie.

A name is a relative path with forward slashes. The names that begin with `prefix/` are said to be under it.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

import pyarrow as pa

from evo.storage.backends.keeper import Keeper

Contents = bytes | Callable[[Path], None]
"""Bytes, or a function that writes them to the local file that it is given."""


class Store(Protocol):
    poll_seconds: float
    """How often it is reasonable to look for news, or to renew a lease."""

    def exists(self, name: str) -> bool:
        """Whether the name, or anything under it, is there."""

    def list(self, prefix: str, start: str = "") -> list[str]:
        """The next part of each name under the prefix, from `start` on, sorted and without repeats."""

    def open(self, name: str) -> pa.NativeFile:
        """One version of the bytes, whatever replaces them meanwhile. Raises OSError."""

    def sizes(self, prefix: str) -> dict[str, int]:
        """The bytes of each name under the prefix."""

    def local(self, name: str) -> Path:
        """A local file or folder with these contents, for as long as the process lives. It is read-only."""

    def fetched(self, name: str) -> AbstractContextManager[Path]:
        """A local file for the block alone. If the name is not there, nor is the file."""

    def put(self, name: str, contents: bytes) -> None:
        """Create or replace something that no run depends on, such as a report. It needs no lease."""

    def remove(self, name: str) -> None:
        """Remove a name, or all under it, if it is there. It needs no lease."""

    def wait_out_outages(self, seconds: float) -> None:
        """From now on, try a store that does not answer for this long. Then StoreUnreachable is raised."""

    def keeper(self) -> Keeper: ...

    def free_bytes(self) -> float:
        """How much more it can hold."""

    def writer(self, epoch: int) -> "StoreWriter":
        """Return a writer for a process that works for the holder of this epoch of the lease."""


class StoreWriter(Protocol):
    """Each change is whole or not at all. It raises Fenced once a newer epoch has begun, else RunFailed."""

    fences_all: bool
    """Otherwise a process that is frozen within `create` or `delete` may still finish that one call.

    Then nothing is deleted, and no name is written, that a later writer could need with other contents.
    """

    def create(self, name: str, contents: Contents) -> None:
        """Write a name. It is durable after `flush`. Of two writes at a time, either may stay."""

    def create_all(self, files: Mapping[str, bytes]) -> None:
        """As `create` of each, but quicker for many small ones. After an error, any of them may be there."""

    def flush(self, prefix: str) -> None:
        """Make durable what any process of this epoch has created under the prefix."""

    def replace(self, name: str, contents: bytes) -> None:
        """Create or replace a name durably, unless another writer could have changed it. This commits."""

    def delete(self, name: str) -> None:
        """Remove a name, or all under it."""

    def append(self, name: str, contents: bytes) -> None:
        """Add to a log. It never raises: what cannot be written is dropped."""
