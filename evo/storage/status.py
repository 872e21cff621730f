"""What `evoctl status` says of a run folder."""

from typing import Any

from evo.storage import individuals, times
from evo.storage.backends import lease
from evo.storage.run import StoredRun


def status(run: StoredRun) -> dict[str, Any]:
    """`generation` is the last committed one, or None before the founders are.

    `ahead` is how many more are trained, and wait for the store.
    """
    # In this order, a run that is seen finished is seen with its last generation.
    standing = lease.confirmed_status(run)
    generation = individuals.last_generation(run)
    record = run.read_record()  # A resume may have changed it.
    config, ahead = record.config, times.read_ahead(run)
    is_current = standing.state == "running" and ahead.epoch == standing.epoch
    committed = -1 if generation is None else generation
    return {
        "state": standing.state,
        "generation": generation,
        "generations": config.generations,
        "ahead": max(ahead.trained - committed, 0) if is_current else 0,
        "id": run.record.id,
        "name": run.name,
        "organism": config.organism,
        "population": config.population.size,
        "writer": str(standing.holder) if standing.state == "running" else None,
        "error": standing.ending.error if standing.ending else None,
        "changes": record.changes_made(),
        "time_shares": times.read(run).shares(),
    }
