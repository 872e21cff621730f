"""A new run that branches from a generation of another."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ecology import InputError
from evo.population import selection
from evo.config import Config
from evo.errors import RunFailed
from evo.engine.state import LoopState
from evo.engine.rows import resolved_selection
from evo.organisms import loading
from evo.organisms.interface import Organism
from evo.runs.definition import differences, overridden, with_task
from evo.settings import validated
from evo.storage import copying, individuals, retention
from evo.storage.record import Origin
from evo.storage.record import Record
from evo.storage.run import StoredRun
from evo.storage.drafts import new_run
from evo.runs.verification import generation_damage

# These would change the table's columns or what its risk means.
_FIXED = ("organism", "task.", "evaluation.", "ecology.", "selection.risk", "selection.maximize")


def fork(run: str | Path, at: int, out: str | Path, *, overrides: Mapping[str, Any] | None = None) -> Path:
    """Make a run in `out` whose past is `run`'s up to generation `at`, ready to evolve; return its path."""
    source = StoredRun(Path(run))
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
    record = Record(config=config, origins=(*earlier, here), corpus_sha256=source.record.corpus_sha256)
    with new_run(Path(out), record) as draft:
        copying.copy_inputs(source, draft)
        copying.copy_table(source, draft, at, _fitness(source, draft, at))
        copying.copy_weights(source, draft, at, LoopState.read(draft).best)
    return Path(out)


def _changed_config(source: StoredRun, at: int, overrides: Mapping[str, Any]) -> Config:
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


def _fitness(source: StoredRun, draft: StoredRun, at: int) -> np.ndarray:
    """Fitness at the branch is a claim about the next generation, which the fork draws in its own way."""
    risks = individuals.read_generation(source, at)["risk"].to_numpy()
    try:
        return selection.fitness(resolved_selection(draft, draft.config), risks, draft.config.population.size)
    except RunFailed as error:
        raise InputError(f"in generation {at}, {error}") from error
