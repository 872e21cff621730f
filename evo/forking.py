"""A new run that branches from a generation of another."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from ecology import InputError
from evo import selection
from evo.config import Config
from evo.errors import RunFailed
from evo.history import History
from evo.loop import resolved_selection
from evo.organisms import loading
from evo.organisms.interface import Organism
from evo.plan import differences, overridden, with_task
from evo.settings import validated
from evo.storage import individuals, retention
from evo.storage.folder import Origin, Record, RunFolder, new_run
from evo.verification import generation_damage

# These would change the table's columns or what its risk means.
_FIXED = ("organism", "task.", "evaluation.", "ecology.", "selection.risk", "selection.maximize")


def fork(run: str | Path, at: int, out: str | Path, *, overrides: Mapping[str, Any] | None = None) -> Path:
    """Make a run in `out` whose past is `run`'s up to generation `at`, ready to evolve; return its path."""
    source = RunFolder(Path(run))
    available = retention.whole_generations(source)
    if at not in available:
        listed = ", ".join(map(str, available)) or "none"
        raise InputError(f"{run} has no weights for generation {at}; the generations available are: {listed}")
    config = _changed_config(source, at, overrides or {})
    if damage := generation_damage(source, at):
        raise InputError(f"cannot fork at generation {at}: {damage[0]}")
    here = Origin(id=source.record.id, name=source.name, generation=at, config=source.config)
    # Forking a fork before its own branch point leaves that branch out of the past.
    earlier = [o.model_copy(update={"generation": min(o.generation, at)}) for o in source.record.origins]
    with new_run(Path(out), Record(config=config, origins=(*earlier, here))) as draft:
        _copy_inputs(source, draft)
        _copy_table(source, draft, at)
        _copy_weights(source, draft, at)
    return Path(out)


def _changed_config(source: RunFolder, at: int, overrides: Mapping[str, Any]) -> Config:
    old = source.config
    organism = loading.stored(old.organism, source.code)
    new = validated(Config, overridden(old.model_dump(mode="json"), overrides))
    if new.task != old.task:
        new = with_task(new, organism, new.task)
    if refused := _refused(old, new, organism):
        raise InputError(
            f"a fork cannot change {refused}: that alters the table's columns or what its risk means"
        )
    if new.generations < at:
        raise InputError(f"generations ({new.generations}) is a total, so it must be at least {at}")
    for row in individuals.read_generation(source, at).to_pylist():
        for name, trait in new.traits.items():
            if not trait.allows(value := row[f"trait_{name}"]):
                raise InputError(f"traits.{name} must admit {value!r}, which individual {row['id']} has")
    organism(new, source.data, torch.device("cpu")).check()
    return new


def _refused(old: Config, new: Config, organism: type[Organism]) -> str:
    def free(key: str) -> bool:
        return key.startswith("task.") and key.split(".")[1] in organism.training_settings

    keys = [key for key in differences(old, new) if key.startswith(_FIXED) and not free(key)]
    for name in old.traits | new.traits:
        if name not in old.traits or name not in new.traits:
            keys.append(f"traits.{name}")
        elif old.traits[name].type is not new.traits[name].type:
            keys.append(f"traits.{name}.kind")
    return ", ".join(keys)


def _copy_inputs(source: RunFolder, draft: RunFolder) -> None:
    for folder in (source.data, source.code):
        if folder.exists():
            shutil.copytree(folder, draft.path / folder.name, dirs_exist_ok=True)
    files = [source.ecology_file, source.calibration_file]
    if source.config.base == draft.config.base:  # Otherwise the fork trains a base of its own.
        files.append(source.base_weights)
    for file in files:
        if file.exists():
            shutil.copyfile(file, draft.path / file.relative_to(source.path))


def _copy_table(source: RunFolder, draft: RunFolder, at: int) -> None:
    """Fitness at the branch is a claim about the next generation, which the fork draws in its own way."""
    last_file = individuals.block_file(source, at)
    for file in individuals.block_files(source):
        if file < last_file:
            shutil.copyfile(file, draft.individuals / file.name)
    block, branch = individuals.read_block(last_file), individuals.read_generation(source, at)
    try:
        size = draft.config.population.size
        fitness = selection.fitness(resolved_selection(draft), branch["risk"].to_numpy(), size)
    except RunFailed as error:
        raise InputError(f"in generation {at}, {error}") from error
    before = block.slice(0, branch["id"][0].as_py() - block["id"][0].as_py())
    branch = branch.set_column(branch.column_names.index("fitness"), "fitness", pa.array(fitness))
    individuals.block_file(draft, at).write_bytes(individuals.encoded(pa.concat_tables([before, branch])))


def _copy_weights(source: RunFolder, draft: RunFolder, at: int) -> None:
    """All that the fork's retention keeps, of what the original still has."""
    kept = [
        g for g in retention.stored_generations(source) if retention.keeps(draft.config.checkpoint, g, at)
    ]
    rows = [row for g in kept for row in individuals.read_generation(source, g).to_pylist()]
    best = History.read(draft).best
    for row in [*rows, best] if best and best["generation"] not in kept else rows:
        if source.weights_of(row).exists() or row["generation"] == at:
            draft.generation_weights(row["generation"]).mkdir(exist_ok=True)
            shutil.copyfile(source.weights_of(row), draft.weights_of(row))
