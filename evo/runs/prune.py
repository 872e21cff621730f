"""Freeing disk: removing old weights from a run, in a way that `verify` accepts."""

import errno
import os
from dataclasses import dataclass
from typing import Any

from ecology import InputError
from evo.config import Checkpoint
from evo.engine.state import LoopState
from evo.errors import RunFailed, error_number
from evo.locations import Located
from evo.runs.verify import generation_damage, lost_rows
from evo.settings import validated
from evo.storage import retention, weight_files
from evo.storage.backends.keeper import WRITERS
from evo.storage.backends.lease import at_rest, await_free_lease
from evo.storage.individuals import Row
from evo.storage.run import StoredRun, generation_weights

_PROBE = f"{WRITERS}/room"
_LEASE_BYTES = 64 * 1024
"""Enough for the files and folders with which a lease is taken and ended."""


@dataclass(frozen=True)
class _Spare:
    """What can go of one generation."""

    generation: int
    checkpoints: int
    bytes: int
    best: list[Row]
    """Those of the best few that are in it."""


def prune(run: Located, *, keep_last: int = 1, keep_every: int = 0, remove: bool = False) -> dict[str, Any]:
    """The `generations`, number of `checkpoints` and `bytes` that can go, and whether they were `removed`.

    The weights of the best few stay. The run's own `[checkpoint]` goes on to govern new generations.
    """
    stored, policy = StoredRun(run), validated(Checkpoint, {"keep_last": keep_last, "keep_every": keep_every})
    if lost := lost_rows(stored):
        raise RunFailed(lost)
    if not remove:
        return _described(_spare(stored, LoopState.read(stored), policy)) | {"removed": False}
    freed: list[_Spare] = []
    if not _has_room(stored):
        freed = _make_room(stored, policy)
        if not freed:
            return _described(freed) | {"removed": True}
    with at_rest(stored) as writer:
        state = LoopState.read(stored)
        spare = _spare(stored, state, policy)
        if (last := state.generation) > 0:
            _check_last_generation(stored, last)
            # The record goes first, so that after a crash no file is missing that it promises.
            writer.amend(pruned_before=max(stored.record.pruned_before, last - keep_last + 1))
            for one in spare:
                retention.keep_only(writer, one.generation, one.best)
            writer.notice(f"Pruned {_described(freed + spare)['checkpoints']} checkpoints.")
    return _described(freed + spare) | {"removed": True}


def _make_room(run: StoredRun, policy: Checkpoint) -> list[_Spare]:
    """On a full disk, remove the oldest spare weights until the lease and the record fit. Returns them.

    This needs no lease, as no writer reads the weights of a generation before the last.
    """
    freed: list[_Spare] = []
    await_free_lease(run)
    state = LoopState.read(run)
    spare = _spare(run, state, policy)
    if spare:
        _check_last_generation(run, state.generation)
    for one in spare:
        prefix = generation_weights(one.generation)
        kept = weight_files.by_id(run, one.best).values()  # It takes room to take a row out of a stack.
        sizes = {name: size for name, size in run.store.sizes(prefix).items() if name not in kept}
        for name in sizes if kept else [prefix]:
            run.store.remove(name)
        freed += [_Spare(one.generation, weight_files.count(sizes), sum(sizes.values()), [])] if sizes else []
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


def _spare(run: StoredRun, state: LoopState, policy: Checkpoint) -> list[_Spare]:
    """The generations of the best few come last, as those may need room to leave their stacks."""
    files, found = weight_files.by_id(run, state.top), []
    for generation in retention.stored_generations(run):
        if generation < state.generation and not retention.keeps(policy, generation, state.generation):
            sizes = run.store.sizes(generation_weights(generation))
            best = [row for row in state.top if files.get(row["id"]) in sizes]
            kept = sum(
                sizes[name] // weight_files.count([name]) for name in (files[row["id"]] for row in best)
            )
            if checkpoints := weight_files.count(sizes) - len(best):
                found.append(_Spare(generation, checkpoints, sum(sizes.values()) - kept, best))
    return sorted(found, key=lambda one: bool(one.best))


def _described(spare: list[_Spare]) -> dict[str, Any]:
    return {
        "generations": sorted({one.generation for one in spare}),
        "checkpoints": sum(one.checkpoints for one in spare),
        "bytes": sum(one.bytes for one in spare),
    }
