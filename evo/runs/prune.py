"""Freeing disk: removing old weights from a run, in a way that `verify` accepts."""

import errno
import os
from collections.abc import Callable, Collection
from typing import Any

from ecology import InputError
from evo.config import Checkpoint
from evo.engine.state import LoopState
from evo.errors import RunFailed, error_number
from evo.locations import Located
from evo.runs.verify import generation_damage, lost_rows
from evo.settings import validated
from evo.storage import retention
from evo.storage.backends.keeper import WRITERS
from evo.storage.backends.lease import at_rest, await_free_lease
from evo.storage.run import StoredRun, generation_weights, weights_of

Spare = dict[int, dict[str, int]]
"""Files that can go, with their sizes, by generation."""

_PROBE = f"{WRITERS}/room"
_LEASE_BYTES = 64 * 1024
"""Enough for the files and folders with which a lease is taken and ended."""


def prune(run: Located, *, keep_last: int = 1, keep_every: int = 0, remove: bool = False) -> dict[str, Any]:
    """The `generations`, number of `checkpoints` and `bytes` that can go, and whether they were `removed`.

    The best individual's weights stay. The run's own `[checkpoint]` goes on to govern new generations.
    """
    stored, policy = StoredRun(run), validated(Checkpoint, {"keep_last": keep_last, "keep_every": keep_every})
    if lost := lost_rows(stored):
        raise RunFailed(lost)
    if not remove:
        return _described(_spare(stored, policy)) | {"removed": False}
    freed: Spare = {}
    if not _has_room(stored):
        freed = _make_room(stored, policy)
        if not freed:
            return _described(freed) | {"removed": True}
    with at_rest(stored) as writer:
        spare = _spare(stored, policy)
        if (last := LoopState.read(stored).generation) > 0:
            _check_last_generation(stored, last)
            # The record goes first, so that after a crash no file is missing that it promises.
            writer.amend(pruned_before=max(stored.record.pruned_before, last - keep_last + 1))
            for generation, files in spare.items():
                _delete(stored, generation, files, writer.store.delete)
            writer.notice(f"Pruned {_described(freed | spare)['checkpoints']} checkpoints.")
    return _described(freed | spare) | {"removed": True}


def _make_room(run: StoredRun, policy: Checkpoint) -> Spare:
    """On a full disk, remove the oldest spare weights until the lease and the record fit. Returns them.

    This needs no lease, as no writer reads the weights of a generation before the last.
    """
    freed: Spare = {}
    await_free_lease(run)
    spare = _spare(run, policy)
    if spare:
        _check_last_generation(run, LoopState.read(run).generation)
    for generation, files in spare.items():
        _delete(run, generation, files, run.store.remove)
        freed[generation] = files
        if _has_room(run):
            break
    return freed


def _has_room(run: StoredRun) -> bool:
    """Try a write, as the free space that a file system reports ignores quotas."""
    try:
        run.store.put(_PROBE, os.urandom(len(run.record.encoded()) + _LEASE_BYTES))
    except InputError as error:
        if error.__cause__ and error_number(error.__cause__) in (errno.ENOSPC, errno.EDQUOT):
            return False
        raise
    run.store.remove(_PROBE)
    return True


def _check_last_generation(run: StoredRun, last: int) -> None:
    if damage := generation_damage(run, last):
        raise RunFailed(f"nothing was removed, as the run may need its old weights: {damage[0]}")


def _delete(run: StoredRun, generation: int, files: Collection[str], delete: Callable[[str], None]) -> None:
    prefix = generation_weights(generation)
    for name in [prefix] if len(files) == len(run.store.list(prefix)) else files:
        delete(name)


def _spare(run: StoredRun, policy: Checkpoint) -> Spare:
    state, found = LoopState.read(run), {}
    best = state.best and weights_of(state.best)
    for generation in retention.stored_generations(run):
        if generation < state.generation and not retention.keeps(policy, generation, state.generation):
            sizes = run.store.sizes(generation_weights(generation))
            if files := {name: size for name, size in sizes.items() if name != best}:
                found[generation] = files
    return found


def _described(spare: Spare) -> dict[str, Any]:
    sizes = [size for files in spare.values() for size in files.values()]
    return {"generations": list(spare), "checkpoints": len(sizes), "bytes": sum(sizes)}
