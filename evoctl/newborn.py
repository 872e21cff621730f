"""A run that is refused before it has begun leaves nothing, so that the corrected command can make it."""

from pathlib import Path
from types import TracebackType
from typing import Self

from ecology import InputError


class Newborn:
    def __init__(self) -> None:
        self._had_folder: dict[Path, bool] = {}

    def expect(self, out: Path) -> None:
        """Call this before making a run."""
        from evo.storage.folder import RunFolder

        if not RunFolder.exists(out):
            self._had_folder[out.resolve()] = out.exists()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        from evo.storage import individuals, lease
        from evo.storage.folder import RunFolder

        if not isinstance(error, InputError):
            return
        for run in (RunFolder(out) for out in self._had_folder if RunFolder.exists(out)):
            start = run.record.origins[-1].generation if run.record.origins else None
            if individuals.last_generation(run) == start and lease.standing(run).released:
                run.discard()
                if not self._had_folder[run.path]:
                    run.path.rmdir()
