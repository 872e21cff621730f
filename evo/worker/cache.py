"""A worker's checkpoints in memory: those that its births start from, and those that are still being written.

They stay on the device while it has room, so that a child's start is a copy within the device.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import torch

from evo.engine.births import Birth, Parent, Stored
from evo.engine.futures import after
from evo.errors import ParentUnavailable
from evo.storage.run import weights_name
from evo.storage.weights import Checkpoint
from evo.storage.writer import Writer
from evo.worker.device import cloned, on_device, on_host, room_for_checkpoints
from evo.worker.saver import Saver, Write

DEFAULT_BYTES = 10**9
"""The bound on the host, unless one checkpoint is larger or `resources.checkpoint_mb` sets another."""
_MOST_HELD = 4096
"""A tiny checkpoint's Python objects outweigh its tensors."""
_WITH_GAPS = 1.125
"""The heap keeps gaps between tensors that outlive a birth: up to a tenth of their size, with distilgpt2."""
_PREFETCHED_FROM_BYTES = 2**24

Key = int | str
"""The ticket of the birth that made a checkpoint, or its name in the store."""
Loan = Checkpoint | str | None
"""What a worker has of a birth of its own: the checkpoint, or else the hash under which it is stored."""
Borrow = Callable[[int], Loan]
"""Asks the worker that made this ticket."""


@dataclass(frozen=True)
class _Entry:
    checkpoint: Checkpoint
    needed_until: float
    """The last generation that can start from it."""
    write: Write | None = None

    @property
    def is_written(self) -> bool:
        return self.write is None or self.write.done()


class CheckpointCache:
    """One thread does the births. Others may call `lend` and `stored` meanwhile."""

    def __init__(self, writer: Writer, device: torch.device, savers: Executor | None = None) -> None:
        """`savers` writes the checkpoints. By default, threads do."""
        self._writer, self._device, self._resources = writer, device, writer.run.config.resources
        self._entries: OrderedDict[Key, _Entry] = OrderedDict()
        """The last used comes last."""
        self._bytes = self._largest = 0
        self._device_room: float | None = None
        """It is measured after the first birth that trains. With 0, checkpoints are held on the host."""
        self._writes: dict[int, tuple[int, Write]] = {}
        """Each ticket's generation and write."""
        self._generation = 0
        self._spent: set[Key] = set()
        """Those that no birth needs any more. They are held only until they are written."""
        self._saver = Saver(writer, savers)
        self._fetcher = ThreadPoolExecutor(1, "fetcher")
        self._prefetch: tuple[Parent, Future[tuple[Key, Checkpoint]]] | None = None

    def close(self) -> None:
        self._saver.close()
        self._fetcher.shutdown(cancel_futures=True)

    def of_parent(self, parent: Parent, borrow: Borrow) -> Checkpoint:
        """Return a parent's or a donor's checkpoint: from here, else from its maker, else from the store."""
        if self._prefetch and self._prefetch[0] == parent:
            self._finish_prefetch()
        key, checkpoint = self._fetch(parent, borrow)
        return self._hold(key, _Entry(checkpoint, parent.generation + 1))

    def named(self, name: str, sha256: str | None = None, needed_until: float = math.inf) -> Checkpoint:
        """Return a checkpoint of the store that is no individual's, such as the base model."""
        return self._hold(name, _Entry(self._read(name, sha256), needed_until))

    def prefetch(self, parent: Parent, borrow: Borrow) -> None:
        """Begin to fetch the next birth's likely parent, if checkpoints are large and there is room."""
        is_under_way = parent.ticket in self._entries or (self._prefetch and not self._prefetch[1].done())
        if not is_under_way and _PREFETCHED_FROM_BYTES <= self._largest <= self._bound / 3:
            self._finish_prefetch()
            self._prefetch = parent, self._fetcher.submit(self._fetch, parent, borrow)
            self._trim()

    def lend(self, ticket: int) -> Loan:
        """Return what this worker has of a birth of its own. The checkpoint may lie on the device."""
        if entry := self._entries.get(ticket):
            return entry.checkpoint
        _, write = self._writes.get(ticket, (0, None))
        return write.result()[ticket].sha256 if write and not write.exception() else None

    def save(self, birth: Birth, checkpoint: Checkpoint, *, has_heirs: bool) -> None:
        """Copy a birth's tensors, and have them written. With `has_heirs` they stay, if there is room."""
        if self._device_room is None and birth.role != "elite":
            room = room_for_checkpoints(self._device, self._resources.gpus_per_worker)
            self._device_room = room if room >= 2 * checkpoint.nbytes else 0
        leaves_device = checkpoint.accelerator and not self._device_room
        checkpoint = on_host(checkpoint) if leaves_device else cloned(checkpoint)
        write = self._saver.save(birth, checkpoint)
        self._writes[birth.ticket] = birth.generation, write
        if not has_heirs:
            self._spent.add(birth.ticket)
        self._hold(birth.ticket, _Entry(checkpoint, birth.generation + 1, write))

    def flush(self) -> None:
        """Begin to write the small checkpoints that `save` has gathered."""
        self._saver.flush()

    def stored(self, tickets: Sequence[int]) -> Future[list[Stored]]:
        writes = {self._writes[ticket][1] for ticket in tickets if ticket in self._writes}

        def in_order() -> list[Stored]:
            by_ticket = {ticket: one for write in writes for ticket, one in write.result().items()}
            return [by_ticket.get(ticket, Stored()) for ticket in tickets]

        return after(writes, in_order)

    def make_room(self, births: Sequence[Birth]) -> None:
        """Before these births begin, wait for writes until what is held is within the bound."""
        generation = births[0].generation
        if generation != self._generation:
            self._generation = generation
            self._finish_prefetch()
            self._writes = {key: write for key, write in self._writes.items() if write[0] >= generation - 2}
            self._spent |= {key for key, entry in self._entries.items() if entry.needed_until < generation}
        for key in [key for key in self._spent if self._entries[key].is_written]:
            self._drop(key)
        for ticket in (birth.parent.ticket for birth in births if birth.parent):
            if ticket is not None and ticket in self._entries:
                self._entries.move_to_end(ticket)
        while not self._trim():
            self.flush()
            wait(self._pending_writes(), return_when="FIRST_COMPLETED")

    def leave_device(self) -> bool:
        """Hold checkpoints on the host from now on. Return whether that frees any device memory."""
        if not self._device_room:
            return False
        self._finish_prefetch()
        self.flush()
        wait(self._pending_writes())
        for key in list(self._entries):
            self._drop(key)
        self._device_room = 0
        return True

    def _fetch(self, parent: Parent, borrow: Borrow) -> tuple[Key, Checkpoint]:
        """Return the checkpoint, and the key to hold it under."""
        sha256 = parent.sha256
        if parent.ticket is not None:
            loan = self.lend(parent.ticket)
            if isinstance(loan, Checkpoint):
                return parent.ticket, loan
            loan = loan or borrow(parent.ticket)
            if isinstance(loan, Checkpoint):
                return parent.ticket, self._received(loan)
            sha256 = sha256 or loan
        if sha256 is None:
            raise ParentUnavailable(f"slot {parent.slot} of generation {parent.generation} is not to be had")
        name = weights_name(parent.generation, parent.slot, sha256)
        return name if parent.ticket is None else parent.ticket, self._read(name, sha256)

    def _read(self, name: str, sha256: str | None) -> Checkpoint:
        entry = self._entries.get(name)
        return (
            entry.checkpoint if entry else self._received(Checkpoint.stored(self._writer.run, name, sha256))
        )

    def _received(self, checkpoint: Checkpoint) -> Checkpoint:
        fits = self._device_room and 2 * checkpoint.nbytes <= self._device_room
        return on_device(checkpoint, self._device) if fits else checkpoint

    def _finish_prefetch(self) -> None:
        """An error is left to the birth that needs the checkpoint, which tries again."""
        if self._prefetch:
            parent, fetch = self._prefetch
            has_failed, self._prefetch = fetch.exception(), None
            if not has_failed:
                key, checkpoint = fetch.result()
                self._hold(key, _Entry(checkpoint, parent.generation + 1))

    def _pending_writes(self) -> set[Write]:
        return {entry.write for entry in self._entries.values() if entry.write}

    @property
    def _bound(self) -> float:
        chosen = self._resources.checkpoint_mb
        bound = math.inf if chosen is None else chosen * 1e6 / _WITH_GAPS
        if self._device_room:
            return min(bound, self._device_room)
        return max(DEFAULT_BYTES / _WITH_GAPS, self._largest) if chosen is None else bound

    def _hold(self, key: Key, entry: _Entry) -> Checkpoint:
        if key not in self._entries:
            self._entries[key] = entry
            self._bytes += entry.checkpoint.nbytes
            self._largest = max(self._largest, entry.checkpoint.nbytes)
        self._entries.move_to_end(key)
        self._trim()
        return entry.checkpoint

    def _trim(self) -> bool:
        """Drop written checkpoints, the longest unused first. Return whether the rest fit the bound."""
        bound = self._bound - (self._largest if self._prefetch else 0)
        while self._bytes > bound or len(self._entries) > _MOST_HELD:
            key = next((key for key, entry in self._entries.items() if entry.is_written), None)
            if key is None:
                return False
            self._drop(key)
        return True

    def _drop(self, key: Key) -> None:
        self._spent.discard(key)
        self._bytes -= self._entries.pop(key).checkpoint.nbytes
