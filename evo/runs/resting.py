"""Holding the lease of a run that is not running, for a change that is no training."""

from collections.abc import Iterator
from contextlib import contextmanager

from evo.storage.keeper import Ending
from evo.storage.lease import Lease, await_free_lease, lease_status
from evo.storage.run import StoredRun
from evo.storage.writer import Writer


@contextmanager
def at_rest(run: StoredRun) -> Iterator[Writer]:
    """The run keeps its state, but is `stopped` if the block changes its settings."""
    await_free_lease(run)  # Its driver may be about to finish.
    ending = lease_status(run).ending or Ending(state="interrupted")
    lease, before = Lease(run), run.record
    try:
        run.record = before = run.read_record()  # The last writer may have changed it meanwhile.
        yield lease.writer
    finally:
        if run.record.model_copy(update={"pruned_before": before.pruned_before}) != before:
            ending = Ending(state="stopped")
        lease.release(ending.state, ending.error)
