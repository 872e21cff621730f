"""Which weights stay: the last generations', every Nth generation's, and the best individual's."""

from collections.abc import Iterable

from evo.config import Checkpoint
from evo.storage import individuals
from evo.storage.individuals import Row
from evo.storage.record import Record
from evo.storage.run import WEIGHTS, StoredRun, generation_weights, weights_of
from evo.storage.writer import Writer


def keeps(policy: Checkpoint, generation: int, last: int) -> bool:
    periodic = policy.keep_every > 0 and generation % policy.keep_every == 0
    return generation <= last and (generation > last - policy.keep_last or periodic)


def always_kept(record: Record, generation: int, last: int) -> bool:
    """Whether the present policy keeps a generation, and no former one can have removed it."""
    if record.origins and generation < record.origins[-1].generation:
        return False  # The original may have.
    former = [change for change in record.changes if change.generation >= generation]
    return keeps(record.config.checkpoint, generation, last) and all(
        keeps(change.config.checkpoint, generation, change.generation) for change in former
    )


def prune(writer: Writer, generations: Iterable[int], last: int, best: Row | None) -> None:
    """Remove what these generations need not keep, now that `last` is committed."""
    run = writer.run
    for generation in generations:
        prefix = generation_weights(generation)
        if keeps(run.config.checkpoint, generation, last) or not run.store.exists(prefix):
            continue
        if best and best["generation"] == generation:
            for name in {f"{prefix}/{file}" for file in run.store.list(prefix)} - {weights_of(best)}:
                writer.store.delete(name)
        else:
            writer.store.delete(prefix)


def has_weights(run: StoredRun, row: Row) -> bool:
    return row["weights_sha256"] is not None and run.store.exists(weights_of(row))


def weighted_rows(run: StoredRun, generation: int) -> list[Row]:
    """The individuals of a generation that have or had weights: all but those with a recorded error."""
    return [row for row in individuals.read_generation(run, generation).to_pylist() if row["weights_sha256"]]


def stored_generations(run: StoredRun) -> list[int]:
    """The generations that have any weights stored, committed or not."""
    return sorted(int(name) for name in run.store.list(WEIGHTS) if name.isdigit())


def whole_generations(run: StoredRun) -> list[int]:
    """The committed generations of which every individual's weights are there."""
    last = individuals.last_generation(run)
    return [
        generation
        for generation in stored_generations(run)
        if last is not None
        and generation <= last
        and all(has_weights(run, row) for row in weighted_rows(run, generation))
    ]
