"""A worker's checkpoints: those that its births start from, and those that it stores behind its training."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from evo.engine.births import Birth, Parent, Stored
from evo.engine.futures import after
from evo.engine.heap import return_freed_memory
from evo.engine.saving import LARGE_BYTES, Saver, Write, give_way
from evo.errors import ParentUnavailable
from evo.storage.run import weights_name
from evo.storage.weights import Checkpoint
from evo.storage.writer import Writer

DEFAULT_BYTES = 10**9
"""Of checkpoints in memory, or one if that is larger, unless `resources.checkpoint_mb` says otherwise."""
# A tiny checkpoint's Python objects outweigh its tensors.
_MOST_HELD = 4096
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
    write: Write | None = None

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
        self._writes: dict[int, tuple[int, Write]] = {}
        """By ticket, with the generation."""
        self._generation = 0
        self._spent: set[int | str] = set()
        """The keys of those that no birth needs any more, and that are held until they are written."""
        self._saver = Saver(writer, savers)
        self._fetcher = ThreadPoolExecutor(1, "fetcher", give_way)
        self._expected: tuple[Parent, Future[tuple[int | str, Checkpoint]]] | None = None

    def close(self) -> None:
        self._saver.close()
        self._fetcher.shutdown(cancel_futures=True)

    def of_source(self, source: Parent, borrow: Borrow) -> Checkpoint:
        """A parent's or a donor's: from this worker's memory, else from its maker, else from the store."""
        if self._expected and self._expected[0] == source:
            self._take_in_expected()
        key, checkpoint = self._found(source, borrow)
        return self._hold(key, _Held(checkpoint, source.generation + 1))

    def expect(self, parent: Parent, borrow: Borrow) -> None:
        """Fetch a parent that the next birth will probably need, if that is slow and there is room for it."""
        is_there = parent.ticket in self._held or (self._expected and not self._expected[1].done())
        if not is_there and LARGE_BYTES <= self._largest <= self._bound / 3:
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
        return write.result()[ticket].sha256 if write and not write.exception() else None

    def save(self, birth: Birth, checkpoint: Checkpoint, *, has_heirs: bool) -> None:
        """With `has_heirs` it stays in memory once it is written, if there is room."""
        write = self._saver.save(birth, checkpoint)
        self._writes[birth.ticket] = birth.generation, write
        if not has_heirs:
            self._spent.add(birth.ticket)
        self._hold(birth.ticket, _Held(checkpoint, birth.generation + 1, write))

    def send(self) -> None:
        """After a batch: the small checkpoints that `save` has gathered begin to be written."""
        self._saver.send()

    def stored(self, tickets: Sequence[int]) -> Future[list[Stored]]:
        writes = {self._writes[ticket][1] for ticket in tickets if ticket in self._writes}

        def in_order() -> list[Stored]:
            found = {ticket: one for write in writes for ticket, one in write.result().items()}
            return [found.get(ticket, Stored()) for ticket in tickets]

        return after(writes, in_order)

    def make_room(self, births: Sequence[Birth]) -> None:
        """Before these births begin: waits for writes, until what is held is within the bound."""
        if (generation := births[0].generation) != self._generation:
            self._generation = generation
            self._take_in_expected()
            self._writes = {key: made for key, made in self._writes.items() if made[0] >= generation - 2}
            self._spent |= {key for key, held in self._held.items() if held.needed_until < generation}
        self._drop_spent()
        for ticket in (birth.parent.ticket for birth in births if birth.parent):
            if ticket is not None and ticket in self._held:
                self._held.move_to_end(ticket)
        while not self._trim():
            self.send()
            wait({held.write for held in self._held.values() if held.write}, return_when="FIRST_COMPLETED")
        if self._largest >= LARGE_BYTES:
            return_freed_memory()

    def _found(self, parent: Parent, borrow: Borrow) -> tuple[int | str, Checkpoint]:
        """With the key to hold it under."""
        sha256 = parent.sha256
        if parent.ticket is not None:
            found = self.lend(parent.ticket) or self._from_the_disk(parent) or borrow(parent.ticket)
            if isinstance(found, Checkpoint):
                return parent.ticket, found
            sha256 = sha256 or found
        if sha256 is None:
            raise ParentUnavailable(f"slot {parent.slot} of generation {parent.generation} is not to be had")
        name = weights_name(parent.generation, parent.slot, sha256)
        held = self._held.get(name)
        key = name if parent.ticket is None else parent.ticket
        return key, held.checkpoint if held else Checkpoint.stored(self._writer.run, name, sha256)

    def _from_the_disk(self, parent: Parent) -> Checkpoint | None:
        """A neighbour's small one, if it is there yet. Its busy maker takes longer to answer."""
        if (sha256 := parent.nearby_sha256) is None:
            return None
        run, name = self._writer.run, weights_name(parent.generation, parent.slot, sha256)
        return Checkpoint.stored(run, name, sha256).unmapped() if run.store.exists(name) else None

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

    def _drop_spent(self) -> None:
        for key in [key for key in self._spent if self._held[key].is_written]:
            self._drop(key)

    def _drop(self, key: int | str) -> None:
        self._spent.discard(key)
        self._bytes -= self._held.pop(key).checkpoint.nbytes
