"""Copying a run's past into the draft of its fork."""

import shutil

import numpy as np

from evo.storage import individuals, retention
from evo.storage.individuals import Row
from evo.storage.run import CALIBRATION, DATA, ECOLOGY, FOUNDERS, SHARED, StoredRun, weights_of


def copy_inputs(source: StoredRun, draft: StoredRun) -> None:
    bases = {stretch.base for stretch in draft.record.past}
    # One by one, as after a replay they may lie in two places.
    shared = (f"{SHARED}/{file}" for file in source.store.list(SHARED))
    names = {DATA, ECOLOGY, CALIBRATION, FOUNDERS, *shared, *source.code_names(), *bases}
    for name in filter(source.store.exists, names):
        _copy(source, draft, name)


def copy_table(source: StoredRun, draft: StoredRun, at: int, fitness: np.ndarray) -> None:
    """Copy the table up to generation `at`, which gets a new fitness."""
    last = individuals.block_name(at)
    lacking = individuals.lacking_columns(individuals.read_block(source, last), draft.config)
    for name in (name for name in individuals.block_names(source) if name <= last):
        if name < last and not lacking:
            _copy(source, draft, name)
            continue
        block = individuals.with_columns_for(individuals.read_block(source, name), draft.config)
        if name == last:
            block = block.slice(0, block["generation"].to_numpy().searchsorted(at + 1))
            block = individuals.with_last_fitness(block, fitness)
        (draft.folder / name).write_bytes(individuals.encoded(block))


def copy_weights(source: StoredRun, draft: StoredRun, at: int, best: Row | None) -> None:
    """Copy all the weights that the fork's retention keeps, of those that the original still has."""
    kept = [
        g for g in retention.stored_generations(source) if retention.keeps(draft.config.checkpoint, g, at)
    ]
    rows = [row for g in kept for row in retention.weighted_rows(source, g)]
    for row in [*rows, best] if best and best["generation"] not in kept else rows:
        if retention.has_weights(source, row) or row["generation"] == at:
            _copy(source, draft, weights_of(row))


def _copy(source: StoredRun, draft: StoredRun, name: str) -> None:
    copy = draft.folder / name
    if source.store.list(name):
        shutil.copytree(source.store.local(name), copy, dirs_exist_ok=True)
    elif name not in (DATA, FOUNDERS):  # Which may be empty folders.
        copy.parent.mkdir(parents=True, exist_ok=True)
        with source.store.fetched(name) as original:
            shutil.copyfile(original, copy)
