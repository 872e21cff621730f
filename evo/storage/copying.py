"""Copying a run's past into the draft of its fork."""

import shutil

import numpy as np
import pyarrow as pa

from evo.storage import individuals, retention
from evo.storage.folder import RunFolder
from evo.storage.individuals import Row


def copy_inputs(source: RunFolder, draft: RunFolder) -> None:
    for folder in (source.data, source.code):
        if folder.exists():
            shutil.copytree(folder, draft.path / folder.name, dirs_exist_ok=True)
    files = [source.ecology_file, source.calibration_file]
    if source.config.base == draft.config.base:  # Otherwise the fork trains a base of its own.
        files.append(source.base_weights)
    for file in files:
        if file.exists():
            shutil.copyfile(file, draft.path / file.relative_to(source.path))


def copy_table(source: RunFolder, draft: RunFolder, at: int, fitness: np.ndarray) -> None:
    """Up to generation `at`, which gets a new fitness."""
    last_file = individuals.block_file(source, at)
    for file in individuals.block_files(source):
        if file < last_file:
            shutil.copyfile(file, draft.individuals / file.name)
    block, branch = individuals.read_block(last_file), individuals.read_generation(source, at)
    before = block.slice(0, branch["id"][0].as_py() - block["id"][0].as_py())
    branch = branch.set_column(branch.column_names.index("fitness"), "fitness", pa.array(fitness))
    individuals.block_file(draft, at).write_bytes(individuals.encoded(pa.concat_tables([before, branch])))


def copy_weights(source: RunFolder, draft: RunFolder, at: int, best: Row | None) -> None:
    """All that the fork's retention keeps, of what the original still has."""
    kept = [
        g for g in retention.stored_generations(source) if retention.keeps(draft.config.checkpoint, g, at)
    ]
    rows = [row for g in kept for row in individuals.read_generation(source, g).to_pylist()]
    for row in [*rows, best] if best and best["generation"] not in kept else rows:
        if source.weights_of(row).exists() or row["generation"] == at:
            draft.generation_weights(row["generation"]).mkdir(exist_ok=True)
            shutil.copyfile(source.weights_of(row), draft.weights_of(row))
