"""Which weights stay: the last generations', every Nth generation's, and the best individual's.

With `checkpoint.keep = "parents"`, a generation before the last keeps only those who have children.
A generation stays for as long as the policy that it was made under keeps it, or a later one does. So a change
of policy removes nothing sooner than it would have gone.
"""

from collections.abc import Callable, Iterable

import pyarrow as pa

from evo.config import Checkpoint
from evo.errors import RunFailed
from evo.storage import individuals
from evo.storage.individuals import Row
from evo.storage.record import Record
from evo.storage.run import WEIGHTS, StoredRun, generation_weights, weights_of
from evo.storage.writer import Writer


def keeps(policy: Checkpoint, generation: int, last: int) -> bool:
    periodic = policy.keep_every > 0 and generation % policy.keep_every == 0
    return generation <= last and (generation > last - policy.keep_last or periodic)


def keeps_whole(policy: Checkpoint, generation: int, last: int) -> bool:
    return keeps(policy, generation, last) and (policy.keep == "all" or generation == last)


def policies(record: Record, generation: int) -> list[Checkpoint]:
    """Return the policies that the run has had since it made this generation, oldest first."""
    former = [change.config.checkpoint for change in record.changes if change.generation >= generation]
    return [*former, record.config.checkpoint]


def expiring(record: Record, last: int) -> set[int]:
    """Return the generations of which a policy may keep less, now that `last` is committed."""
    return {last - 1, *(last - policy.keep_last for policy in policies(record, 0))}


def owed_ids(run: StoredRun, generation: int, last: int) -> set[int]:
    """Return the ids in a generation whose weights have been kept without a break until `last`."""
    record = run.record
    if record.origins and generation < record.origins[-1].generation:
        return set()  # The original may have removed them.
    if generation < min(record.pruned_before, last):
        return set()
    # Each policy keeps less as time passes, so it is enough to look at the last generation under each.
    ends = [*(change.generation for change in record.changes if change.generation >= generation), last]
    history = policies(record, generation)

    def always(rule: Callable[[Checkpoint, int, int], bool]) -> bool:
        return all(
            any(rule(policy, generation, end) for policy in history[:count])
            for count, end in enumerate(ends, start=1)
        )

    if not always(keeps):
        return set()
    return {row["id"] for row in (weighted_rows if always(keeps_whole) else parents)(run, generation)}


def prune(writer: Writer, generations: Iterable[int], last: int, best: Row | None) -> None:
    """Remove what these generations need not keep, now that `last` is committed."""
    run = writer.run
    for generation in generations:
        prefix, history = generation_weights(generation), policies(run.record, generation)
        # A later writer makes the same names again, and one frozen here could wake to delete them.
        may_return = generation > last and not writer.store.fences_all
        if may_return or generation < 0 or any(keeps_whole(policy, generation, last) for policy in history):
            continue
        if not (names := _names(run, generation)) and not run.store.exists(prefix):
            continue
        kept = parents(run, generation) if any(keeps(policy, generation, last) for policy in history) else []
        if best and best["generation"] == generation:
            kept.append(best)
        if kept:
            for name in sorted(names - {*map(weights_of, kept)}):
                writer.store.delete(name)
        else:
            writer.store.delete(prefix)


def strays(run: StoredRun, generation: pa.Table) -> list[str]:
    """Return the files of a generation's births that were done twice and came out differently.

    It raises if one of the others is gone, as after a purge or a file server's restart.
    """
    wanted = {*map(weights_of, _weighted(generation.select(["generation", "slot", "weights_sha256"])))}
    found = _names(run, generation["generation"][0].as_py())
    for name in sorted(wanted - found):
        if not run.store.exists(name):  # A network file system may answer a listing from its cache.
            raise RunFailed(
                f"{name} was written and is gone, so its generation is not committed: resume the run"
            )
    return sorted(found - wanted)


def _names(run: StoredRun, generation: int) -> set[str]:
    prefix = generation_weights(generation)
    return {f"{prefix}/{file}" for file in run.store.list(prefix)}


def _weighted(generation: pa.Table) -> list[Row]:
    return [row for row in generation.to_pylist() if row["weights_sha256"]]


def parents(run: StoredRun, generation: int) -> list[Row]:
    """Return the individuals of a generation who are parents or donors of the next."""
    children = individuals.read_generation(run, generation + 1)
    ids = {*individuals.parent_ids(children).tolist(), *individuals.donor_links(children)[1].tolist()}
    return [row for row in weighted_rows(run, generation) if row["id"] in ids]


def has_weights(run: StoredRun, row: Row) -> bool:
    return row["weights_sha256"] is not None and run.store.exists(weights_of(row))


def weighted_rows(run: StoredRun, generation: int) -> list[Row]:
    """The individuals of a generation that have or had weights: all but those with a recorded error."""
    return _weighted(individuals.read_generation(run, generation))


def stored_generations(run: StoredRun) -> list[int]:
    """The generations that have any weights stored, committed or not."""
    return sorted(int(name) for name in run.store.list(WEIGHTS) if name.isdigit())


def whole_generations(run: StoredRun) -> list[int]:
    """The generations whose rows are sound, and of which every individual's weights are there."""
    last, whole = individuals.last_sound_generation(run), []
    for generation in (g for g in stored_generations(run) if last is not None and g <= last):
        if _names(run, generation) >= {*map(weights_of, weighted_rows(run, generation))}:
            whole.append(generation)
    return whole
