"""times.json: where the workers' time has gone, summed over all workers and all starts of a run."""

from contextlib import suppress

from evo.settings import Settings
from evo.storage.run import TIMES, StoredRun


class WorkerSeconds(Settings):
    training: float = 0
    evaluation: float = 0
    storage: float = 0
    """Fetching and loading parents, taking checkpoints, and waiting for room to hold them."""
    waiting: float = 0

    def __add__(self, other: "WorkerSeconds") -> "WorkerSeconds":
        return WorkerSeconds(**{name: seconds + getattr(other, name) for name, seconds in self})

    def shares(self) -> dict[str, float] | None:
        total = sum(seconds for _, seconds in self)
        return {name: seconds / total for name, seconds in self} if total else None


def read(run: StoredRun) -> WorkerSeconds:
    """Nothing depends on the file, so without a sound one the count starts anew."""
    with suppress(OSError, ValueError), run.store.open(TIMES) as file:
        return WorkerSeconds.model_validate_json(file.read())
    return WorkerSeconds()
