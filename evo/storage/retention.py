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
    """Those of a generation whom the present policy keeps, and no former one can have removed."""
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
        if not (files := run.store.list(prefix)) and not run.store.exists(prefix):
            continue
        kept = _parents(run, generation) if keeps(policy, generation, last) else []
        if best and best["generation"] == generation:
            kept.append(best)
        if kept:
            _remove_others(writer, prefix, files, kept)
        else:
            writer.store.delete(prefix)


def checked_files(writer: Writer, generation: pa.Table) -> list[str]:
    """Of a generation about to be committed. A file server that restarts, or a purge, may have lost one."""
    rows, store = _weighted(generation), writer.run.store
    files = store.list(prefix := generation_weights(generation["generation"][0].as_py()))
    # A network file system may answer a listing from its cache.
    for name in sorted({*map(weights_of, rows)} - {f"{prefix}/{file}" for file in files}):
        if not store.exists(name):
            raise RunFailed(
                f"{name} was written and is gone, so its generation is not committed: resume the run"
            )
    return files


def remove_strays(writer: Writer, generation: pa.Table, files: list[str]) -> None:
    """Of a committed generation: the checkpoints of births that were done twice, and came out differently."""
    prefix = generation_weights(generation["generation"][0].as_py())
    _remove_others(writer, prefix, files, _weighted(generation))


def _weighted(generation: pa.Table) -> list[Row]:
    rows = generation.select(["generation", "slot", "weights_sha256"]).to_pylist()
    return [row for row in rows if row["weights_sha256"]]


def _remove_others(writer: Writer, prefix: str, files: list[str], kept: list[Row]) -> None:
    for name in sorted({f"{prefix}/{file}" for file in files} - {*map(weights_of, kept)}):
        writer.store.delete(name)


def _parents(run: StoredRun, generation: int) -> list[Row]:
    """And donors."""
    children = individuals.read_generation(run, generation + 1)
    ids = {*individuals.parent_ids(children).tolist(), *individuals.donor_links(children)[1].tolist()}
    return [row for row in weighted_rows(run, generation) if row["id"] in ids]


def has_weights(run: StoredRun, row: Row) -> bool:
    return row["weights_sha256"] is not None and run.store.exists(weights_of(row))


def weighted_rows(run: StoredRun, generation: int) -> list[Row]:
    """The individuals of a generation that have or had weights: all but those with a recorded error."""
    return [row for row in individuals.read_generation(run, generation).to_pylist() if row["weights_sha256"]]


def stored_generations(run: StoredRun) -> list[int]:
    """The generations that have any weights stored, committed or not."""
    return sorted(int(name) for name in run.store.list(WEIGHTS) if name.isdigit())


def whole_generations(run: StoredRun) -> list[int]:
    """The generations whose rows are sound, and of which every individual's weights are there."""
    last, whole = individuals.last_sound_generation(run), []
    for generation in (g for g in stored_generations(run) if last is not None and g <= last):
        prefix = generation_weights(generation)
        names = {f"{prefix}/{file}" for file in run.store.list(prefix)}
        if names >= {*map(weights_of, weighted_rows(run, generation))}:
            whole.append(generation)
    return whole
