"""A worker's instance of the organism, kept as a new one would be."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from evo.engine import merging
from evo.engine.births import Birth
from evo.engine.building import Builder
from evo.engine.checksums import Checksum, checksum
from evo.engine.frozen import FrozenTensors
from evo.errors import RunFailed
from evo.organisms.interface import Organism
from evo.organisms.loading import BUILT_IN, give_functions, open_organism
from evo.storage.record import GenerationSettings
from evo.storage.writer import Writer

_MOST_ENTRIES = 10_000
"""A longer list or dict, such as a vocabulary, is not searched for arrays after each birth."""


class Instances:
    def __init__(
        self, writer: Writer, device: torch.device, heartbeat: Callable[[], None], cores: int
    ) -> None:
        self._writer, self._device, self._heartbeat, self._cores = writer, device, heartbeat, cores
        self._warned = False
        self._frozen = FrozenTensors(writer, device)
        self._open(writer.run.record.settings)

    def under(self, settings: GenerationSettings) -> Organism:
        if settings != self._settings:
            self._open(settings)
        return self._organism

    @contextmanager
    def guarding_data(self, births: Sequence[Birth]) -> Iterator[None]:
        """If the block changes what was prepared, later births get a new instance. It warns once."""
        try:
            yield
        except RunFailed:
            self._replace_if_changed()
            raise
        if all(birth.is_measured for birth in births):  # None of the organism's code has run.
            return
        if (name := self._replace_if_changed()) and len(births) > 1 and self._settings.rules.isolates_data:
            raise RunFailed(
                f"the organism changes {name} in place, so the lives of a stack would depend on "
                "each other: work on a copy, or set stack_size = 1"
            )

    def _open(self, settings: GenerationSettings) -> None:
        # First, as loading code makes the process forget the modules that it loaded last.
        code = self._writer.run.store.local(settings.code)
        self.merge = merging.method_of(settings.config.reproduction, code)
        self._organism = give_functions(open_organism(self._writer.run, self._device, settings), [code])
        self._organism.heartbeat = self._heartbeat
        self._organism._evo_cores = self._cores
        self.builder = Builder(self._organism, settings.rules, self._frozen)
        self._settings = settings
        self._checksums = self._data_checksums()

    def _replace_if_changed(self) -> str | None:
        """The name of an array that has changed."""
        now = self._data_checksums()
        name = next((name for name, before in self._checksums.items() if now.get(name) != before), None)
        if name is None:
            return None
        if self._settings.rules.isolates_data:
            self._open(self._settings)
            effect = "it is read anew for each individual, which costs time"
        else:
            self._checksums = {}
            effect = "under this run's older rules, later individuals get the changed data"
        if not self._warned:
            self._writer.warn(f"the organism changes {name} in place: {effect}. Work on a copy")
            self._warned = True
        return name

    def _data_checksums(self) -> dict[str, Checksum]:
        """By their names in the organism's code. A read-only flag would not do: torch writes through it."""
        organism = self._organism
        if self._settings.config.organism in BUILT_IN:
            return {}
        names = {*organism._evo_prepared, *(["data"] if type(organism).data is Organism.data else [])}
        arrays = (
            pair for name in sorted(names) for pair in _arrays(f"self.{name}", getattr(organism, name, None))
        )
        # torch counts a tensor's changes in place.
        return {n: (id(a), a._version) if isinstance(a, torch.Tensor) else checksum(a) for n, a in arrays}


def _arrays(name: str, value: object, depth: int = 2) -> Iterator[tuple[str, np.ndarray | torch.Tensor]]:
    if isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and not value.dtype.hasobject):
        yield name, value
    elif depth and isinstance(value, dict | list | tuple) and len(value) <= _MOST_ENTRIES:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _arrays(
                f'{name}["{key}"]' if isinstance(key, str) else f"{name}[{key}]", item, depth - 1
            )
