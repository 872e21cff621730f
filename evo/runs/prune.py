"""Freeing disk: removing old weights from a run, in a way that `verify` accepts."""

from typing import Any

from evo.config import Checkpoint
from evo.engine.state import LoopState
from evo.errors import RunFailed
from evo.locations import Located
from evo.runs.verify import generation_damage, lost_rows
from evo.settings import validated
from evo.storage import retention
from evo.storage.backends.lease import at_rest
from evo.storage.run import StoredRun, generation_weights, weights_of


def prune(run: Located, *, keep_last: int = 1, keep_every: int = 0, remove: bool = False) -> dict[str, Any]:
    """The `generations`, number of `checkpoints` and `bytes` that can go, and whether they were `removed`.

    The best individual's weights stay. The run's own `[checkpoint]` goes on to govern new generations.
    """
    stored, policy = StoredRun(run), validated(Checkpoint, {"keep_last": keep_last, "keep_every": keep_every})
    if lost := lost_rows(stored):
        raise RunFailed(lost)
    if not remove:
        return _described(_spare(stored, policy)) | {"removed": False}
    with at_rest(stored) as writer:
        found = _described(spare := _spare(stored, policy))
        if (last := LoopState.read(stored).generation) > 0:
            if damage := generation_damage(stored, last):
                raise RunFailed(f"nothing was removed, as the run may need its old weights: {damage[0]}")
            # The record goes first, so that after a crash no file is missing that it promises.
            writer.amend(pruned_before=max(stored.record.pruned_before, last - keep_last + 1))
            for generation, names in spare.items():
                prefix = generation_weights(generation)
                for name in [prefix] if len(names) == len(stored.store.list(prefix)) else list(names):
                    writer.store.delete(name)
            writer.notice(f"Pruned {found['checkpoints']} checkpoints.")
    return found | {"removed": True}


def _spare(run: StoredRun, policy: Checkpoint) -> dict[int, dict[str, int]]:
    """The files that can go, with their sizes, by generation."""
    state, found = LoopState.read(run), {}
    best = state.best and weights_of(state.best)
    for generation in retention.stored_generations(run):
        if generation < state.generation and not retention.keeps(policy, generation, state.generation):
            sizes = run.store.sizes(generation_weights(generation))
            if files := {name: size for name, size in sizes.items() if name != best}:
                found[generation] = files
    return found


def _described(spare: dict[int, dict[str, int]]) -> dict[str, Any]:
    sizes = [size for files in spare.values() for size in files.values()]
    return {"generations": list(spare), "checkpoints": len(sizes), "bytes": sum(sizes)}
