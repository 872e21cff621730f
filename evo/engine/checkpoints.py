"""A worker's checkpoints: those that its births start from, and those that it stores behind its training."""

import ctypes
import math
import os
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from evo.engine.births import Birth, Parent, Stored
from evo.engine.futures import after
from evo.errors import ParentUnavailable
from evo.storage.run import weights_name
from evo.storage.weights import Checkpoint
from evo.storage.writer import Writer

DEFAULT_BYTES = 10**9
"""Of checkpoints in memory, or one if that is larger, unless `resources.checkpoint_mb` says otherwise."""
# A tiny checkpoint's Python objects outweigh its tensors.
_MOST_HELD = 256
# A sync mostly waits, and the disk can merge several.
_SAVERS = 4
_LARGE_BYTES = 2**24
# The heap keeps gaps between the tensors that outlive a birth: up to a tenth of their size, with distilgpt2.
_WITH_GAPS = 1.125

Loan = Checkpoint | str | None
"""What a worker has of a birth of its own: the checkpoint, else the hash under which it is stored."""
Borrow = Callable[[int], Loan]
"""Asks the worker that made this ticket."""


@dataclass(frozen=True)
class _Held:
    checkpoint: Checkpoint
    needed_until: float
    """The last generation that can start from it."""
    write: Future[Stored] | None = None

    @property
    def is_written(self) -> bool:
        return self.write is None or self.write.done()


class Checkpoints:
    """One thread does the births. Others may call `lend` and `stored` meanwhile."""

    def __init__(self, writer: Writer, savers: Executor | None = None) -> None:
        """`savers` writes the small checkpoints: by default, threads do."""
        self._writer = writer
        self._held: OrderedDict[int | str, _Held] = OrderedDict()
        """By ticket or by name. The last used comes last."""
        self._bytes = self._largest = 0
        self._writes: dict[int, tuple[int, Future[Stored]]] = {}
        """By ticket, with the generation."""
        self._generation = 0
        self._savers = savers or ThreadPoolExecutor(_SAVERS, "saver")
        self._large_savers = ThreadPoolExecutor(_SAVERS, "saver", _give_way)
        self._fetcher = ThreadPoolExecutor(1, "fetcher", _give_way)
        self._expected: tuple[Parent, Future[tuple[int | str, Checkpoint]]] | None = None

    def close(self) -> None:
        for threads in (self._savers, self._large_savers, self._fetcher):
            threads.shutdown(cancel_futures=True)

    def of_source(self, source: Parent, borrow: Borrow) -> Checkpoint:
        """A parent's or a donor's: from this worker's memory, else from its maker, else from the store."""
        if self._expected and self._expected[0] == source:
            self._take_in_expected()
        key, checkpoint = self._found(source, borrow)
        return self._hold(key, _Held(checkpoint, source.generation + 1))

    def expect(self, parent: Parent, borrow: Borrow) -> None:
        """Fetch a parent that the next birth will probably need, if that is slow and there is room for it."""
        is_there = parent.ticket in self._held or (self._expected and not self._expected[1].done())
        if not is_there and _LARGE_BYTES <= self._largest <= self._bound / 3:
            self._take_in_expected()
            self._expected = parent, self._fetcher.submit(self._found, parent, borrow)
            self._trim()

    def named(self, name: str, sha256: str | None = None, needed_until: float = math.inf) -> Checkpoint:
        held = self._held.get(name) or _Held(Checkpoint.stored(self._writer.run, name, sha256), needed_until)
        return self._hold(name, held)

    def lend(self, ticket: int) -> Loan:
        if held := self._held.get(ticket):
            return held.checkpoint
        _, write = self._writes.get(ticket, (0, None))
        return write.result().sha256 if write and not write.exception() else None

    def save(self, birth: Birth, checkpoint: Checkpoint, *, has_heirs: bool) -> None:
        """Returns at once. With `has_heirs` it stays in memory once it is written, if there is room."""
        savers = self._savers if checkpoint.nbytes < _LARGE_BYTES else self._large_savers
        write = savers.submit(self._write, birth, checkpoint)
        self._writes[birth.ticket] = birth.generation, write
        self._hold(birth.ticket, _Held(checkpoint, birth.generation + 1 if has_heirs else -1, write))

    def stored(self, tickets: Sequence[int]) -> Future[list[Stored]]:
        writes = [self._writes.get(ticket, (0, None))[1] for ticket in tickets]
        return after(
            [*filter(None, writes)], lambda: [write.result() if write else Stored() for write in writes]
        )

    def make_room(self, births: Sequence[Birth]) -> None:
        """Before these births begin: waits for writes, until what is held is within the bound."""
        if (generation := births[0].generation) != self._generation:
            self._generation = generation
            self._take_in_expected()
            self._writes = {key: made for key, made in self._writes.items() if made[0] >= generation - 2}
        for key in [
            k for k, held in self._held.items() if held.needed_until < generation and held.is_written
        ]:
            self._drop(key)
        for key in self._held.keys() & {birth.parent.ticket for birth in births if birth.parent}:
            self._held.move_to_end(key)
        while not self._trim():
            wait([held.write for held in self._held.values() if held.write], return_when="FIRST_COMPLETED")
        if self._largest >= _LARGE_BYTES:
            _return_freed_memory()

    def _found(self, parent: Parent, borrow: Borrow) -> tuple[int | str, Checkpoint]:
        """With the key to hold it under."""
        sha256 = parent.sha256
        if parent.ticket is not None:
            found = self.lend(parent.ticket) or borrow(parent.ticket)
            if isinstance(found, Checkpoint):
                return parent.ticket, found
            sha256 = sha256 or found
        if sha256 is None:
            raise ParentUnavailable(f"slot {parent.slot} of generation {parent.generation} is not to be had")
        name = weights_name(parent.generation, parent.slot, sha256)
        held = self._held.get(name)
        key = name if parent.ticket is None else parent.ticket
        return key, held.checkpoint if held else Checkpoint.stored(self._writer.run, name, sha256)

    def _take_in_expected(self) -> None:
        """An error is left to the birth that needs it, which tries again."""
        if expected := self._expected:
            parent, fetch = expected
            failed, self._expected = fetch.exception(), None
            if not failed:
                key, checkpoint = fetch.result()
                self._hold(key, _Held(checkpoint, parent.generation + 1))

    @property
    def _bound(self) -> float:
        chosen = self._writer.run.config.resources.checkpoint_mb
        return max(DEFAULT_BYTES / _WITH_GAPS, self._largest) if chosen is None else chosen * 1e6 / _WITH_GAPS

    def _write(self, birth: Birth, checkpoint: Checkpoint) -> Stored:
        own = weights_name(birth.generation, birth.slot, checkpoint.sha256)
        self._writer.store.create(
            self._writer.run.record.base if birth.role == "base" else own, checkpoint.write
        )
        return Stored(checkpoint.sha256, checkpoint.has_nan())

    def _hold(self, key: int | str, held: _Held) -> Checkpoint:
        if key not in self._held:
            self._held[key] = held
            self._bytes += held.checkpoint.nbytes
            self._largest = max(self._largest, held.checkpoint.nbytes)
        self._held.move_to_end(key)
        self._trim()
        return held.checkpoint

    def _trim(self) -> bool:
        """Drops written checkpoints, the longest unused first. Whether the rest are within the bound."""
        bound = self._bound - (self._largest if self._expected else 0)
        while self._bytes > bound or len(self._held) > _MOST_HELD:
            if (key := next((key for key, held in self._held.items() if held.is_written), None)) is None:
                return False
            self._drop(key)
        return True

    def _drop(self, key: int | str) -> None:
        self._bytes -= self._held.pop(key).checkpoint.nbytes


def _give_way() -> None:
    """Hashing a large checkpoint should not take the core that the next birth is starting on.

    Small ones are mostly Python, and a thread that gives way while it holds the interpreter stops all others.
    """
    if sys.platform == "linux":  # Elsewhere this would apply to the whole process.
        os.nice(10)


def _return_freed_memory() -> None:
    """glibc keeps the last birth's gradients and moments, as checkpoints lie between them in its heap.

    The next birth fits those holes only in part, so that a worker would creep up by about a model's size.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
