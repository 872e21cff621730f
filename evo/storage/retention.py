"""Which weights stay: the last generations', every Nth generation's, and the best individual's.

With `checkpoint.keep = "parents"`, a generation before the last keeps only those who have children.
"""

from collections.abc import Iterable

import pyarrow as pa

from evo.config import Checkpoint
from evo.errors import RunFailed
from evo.storage import individuals
from evo.storage.individuals import Row
from evo.storage.run import WEIGHTS, StoredRun, generation_weights, weights_of
from evo.storage.writer import Writer


def keeps(policy: Checkpoint, generation: int, last: int) -> bool:
    periodic = policy.keep_every > 0 and generation % policy.keep_every == 0
    return generation <= last and (generation > last - policy.keep_last or periodic)


def owed_ids(run: StoredRun, generation: int, last: int) -> set[int]:
    """Return the ids in a generation that the present policy keeps, and no former one has removed."""
    record = run.record
    if record.origins and generation < record.origins[-1].generation:
        return set()  # The original may have.
    if generation < record.pruned_before:
        return set()
    former = [(c.config.checkpoint, c.generation) for c in record.changes if c.generation >= generation]
    policies = [(record.config.checkpoint, last), *former]
    if not all(keeps(policy, generation, then) for policy, then in policies):
        return set()
    whole = all(keeps_whole(policy, generation, then) for policy, then in policies)
    return {row["id"] for row in (weighted_rows if whole else _parents)(run, generation)}


def keeps_whole(policy: Checkpoint, generation: int, last: int) -> bool:
    return keeps(policy, generation, last) and (policy.keep == "all" or generation == last)


def prune(writer: Writer, generations: Iterable[int], last: int, best: Row | None) -> None:
    """Remove what these generations need not keep, now that `last` is committed."""
    run, policy = writer.run, writer.run.config.checkpoint
    for generation in generations:
        prefix = generation_weights(generation)
        # A later writer makes the same names again, and one frozen here could wake to delete them.
        may_return = generation > last and not writer.store.fences_all
        if may_return or keeps_whole(policy, generation, last) or generation < 0:
            continue
        if not (names := _names(run, generation)) and not run.store.exists(prefix):
            continue
        kept = _parents(run, generation) if keeps(policy, generation, last) else []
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


def _parents(run: StoredRun, generation: int) -> list[Row]:
    """And donors."""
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
