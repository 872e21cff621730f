"""What each experiment has cost, kept on disk so that a resumed reproduction counts its earlier sittings."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ecology.writing import write_whole


class Costs:
    def __init__(self, folder: Path) -> None:
        self._file = folder / "costs.json"
        self._parts: dict[str, list[float]] = (
            json.loads(self._file.read_bytes()) if self._file.exists() else {}
        )

    def add(self, part: str, seconds: float, cpu_seconds: float) -> None:
        before = self._parts.get(part, [0, 0])
        self._keep(part, [before[0] + seconds, before[1] + cpu_seconds])

    @contextmanager
    def repeated(self, part: str) -> Iterator[None]:
        """Time a step that every sitting goes through. Its dearest pass counts."""
        clock, cpu = time.monotonic(), time.process_time()
        yield
        cost = [time.monotonic() - clock, time.process_time() - cpu]
        self._keep(part, max(cost, self._parts.get(part, cost), key=lambda pair: pair[1]))

    def total(self, parts: list[str]) -> tuple[float, float]:
        """Seconds on the clock, and CPU seconds."""
        costs = [self._parts.get(part, [0, 0]) for part in parts]
        return sum(cost[0] for cost in costs), sum(cost[1] for cost in costs)

    def _keep(self, part: str, cost: list[float]) -> None:
        self._parts[part] = cost
        write_whole(self._file, [json.dumps(self._parts, indent=2).encode()])
