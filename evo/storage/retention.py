"""Which weights stay: the last generations', every Nth generation's, and the best individual's."""

from collections.abc import Iterable

from evo.config import Checkpoint
from evo.storage import individuals
from evo.storage.folder import RunFolder
from evo.storage.individuals import Row
from evo.storage.writer import Writer


def keeps(policy: Checkpoint, generation: int, last: int) -> bool:
    periodic = policy.keep_every > 0 and generation % policy.keep_every == 0
    return generation <= last and (generation > last - policy.keep_last or periodic)


def prune(writer: Writer, generations: Iterable[int], last: int, best: Row | None) -> None:
    """Remove what these generations need not keep, now that `last` is committed."""
    run = writer.run
    for generation in generations:
        folder = run.generation_weights(generation)
        if keeps(run.config.checkpoint, generation, last) or not folder.exists():
            continue
        if best and best["generation"] == generation:
            for path in set(folder.iterdir()) - {run.weights_of(best)}:
                writer.remove(path)
        else:
            writer.remove(folder)


def stored_generations(run: RunFolder) -> list[int]:
    """The generations that have any weights on disk, committed or not."""
    return sorted(int(path.name) for path in run.weights.glob("[0-9]*") if path.name.isdigit())


def whole_generations(run: RunFolder) -> list[int]:
    """The committed generations of which every individual's weights are there."""
    last = individuals.last_generation(run)
    return [
        generation
        for generation in stored_generations(run)
        if last is not None
        and generation <= last
        and all(
            run.weights_of(row).exists() for row in individuals.read_generation(run, generation).to_pylist()
        )
    ]
