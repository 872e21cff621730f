"""A worker's checkpoints: finding the one that a birth starts from, and storing the one that it ends with."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from evo.engine.births import Birth
from evo.storage.run import weights_name
from evo.storage.weights import Checkpoint
from evo.storage.writer import Writer

# Recent checkpoints stay in memory up to this size, or one alone if it is larger. So a child born where its
# parent was needs no read, and a worker's memory does not grow with the lineages that it hosts.
_CACHE_BYTES = 32 * 2**20
# A tiny checkpoint's Python objects outweigh its tensors.
_CACHE_ENTRIES = 256
# A sync mostly waits. In threads it overlaps the next evaluation, and the disk can merge several.
_SAVERS = 4

Save = Callable[[Birth, Checkpoint], None]


class Checkpoints:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._cache: OrderedDict[str, Checkpoint] = OrderedDict()
        self._cached_bytes = 0

    def of_parent(self, birth: Birth) -> Checkpoint:
        assert birth.parent is not None
        parent = birth.parent
        return self.named(weights_name(parent.generation, parent.slot, parent.sha256), parent.sha256)

    def named(self, name: str, sha256: str | None = None) -> Checkpoint:
        if name not in self._cache:
            self._remember(name, Checkpoint.read(self._writer.run.store.local(name), sha256))
        return self._cache[name]

    @contextmanager
    def saving(self, count: int, *, cache: bool) -> Iterator[Save]:
        """A function for up to `count` checkpoints, which are all written by the block's end.

        With `cache` they stay in memory too, for their children.
        """
        writes: list[Future[None]] = []

        def save(birth: Birth, checkpoint: Checkpoint) -> None:
            own = weights_name(birth.generation, birth.slot, checkpoint.sha256)
            name = self._writer.run.record.base if birth.role == "base" else own
            if count == 1:  # There is nothing to overlap with, so no thread is started.
                self._writer.store.create(name, checkpoint.write)
            else:
                writes.append(savers.submit(self._writer.store.create, name, checkpoint.write))
            if cache:
                self._remember(name, checkpoint)

        with ThreadPoolExecutor(_SAVERS, "saver") as savers:
            yield save
        for write in writes:
            write.result()

    def _remember(self, name: str, checkpoint: Checkpoint) -> None:
        if name not in self._cache:
            self._cache[name] = checkpoint
            self._cached_bytes += checkpoint.nbytes
        while len(self._cache) > (1 if self._cached_bytes > _CACHE_BYTES else _CACHE_ENTRIES):
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
