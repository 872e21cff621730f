"""Other settings for a run that has a past: what a fork and `resume --set` may change, and what follows."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ecology import InputError
from evo.config import Config, changed_keys, differences
from evo.errors import warn
from evo.organisms import fingerprint, loading
from evo.organisms.blame import blaming
from evo.organisms.interface import Organism
from evo.population.traits import Trait, traits_in
from evo.runs.definition import check_can_distil, overridden, with_task
from evo.settings import validated
from evo.storage import individuals
from evo.storage.record import Record
from evo.storage.run import WEIGHTS, StoredRun

# These would change the table's columns or what its risk means.
_FIXED = ("organism", "task.", "evaluation.", "ecology.", "selection.risk", "selection.maximize")


def changed_config(
    run: StoredRun, at: int, overrides: Mapping[str, Any], kind: type[Organism], who: str
) -> Config:
    """The config after generation `at`, which is -1 before the founders. `who` begins a refusal."""
    old = run.config
    tables = old.model_dump(mode="json")
    # Updated code may have other settings. It gives the defaults of new ones.
    tables["task"] = {key: value for key, value in old.task.items() if key in _task_keys(kind, old)}
    tables = overridden(tables, overrides)
    for name, table in tables["traits"].items() if isinstance(tables["traits"], dict) else ():
        if name in old.traits and isinstance(table, dict):
            _fit_trait(table, old.traits[name], has_founders=at >= 0)
    new = validated(Config, tables)
    if new.task != old.task or kind.Settings.model_fields.keys() - old.task.keys():
        new = with_task(new, kind, new.task)
    _check_allowed(old, new, kind, who)
    if new.generations < at:
        raise InputError(f"generations ({new.generations}) is a total, so it must be at least {at}")
    with blaming(f"the organism {new.organism} could not check its settings", run.code):
        loading.instance(kind, new, run.data, torch.device("cpu"), run.record.settings.rules).check()
    for key in sorted(fingerprint.mentioned(kind, "prepare") & old.task.keys() & new.task.keys()):
        if old.task[key] != new.task[key]:
            warn(f"prepare() reads task.{key} and is not run again, so what it made keeps the old value")
    if at >= 0:
        columns = individuals.read_generation(run, at).column_names
        if unknown := [name for name in new.selection.objectives if f"metric_{name}" not in columns]:
            raise InputError(
                f"selection.objectives needs the metric {unknown[0]!r}, which the run does not have"
            )
        for message in _consequences(run, at, new):
            warn(message)
    return new


def base_name(record: Record, new: Config) -> str:
    """Under other `[base]` settings a run trains another base model, and keeps the one that its past had."""
    if new.base == record.config.base:
        return record.base
    return f"{WEIGHTS}/base-{len(record.past) + 1}.safetensors"


def _task_keys(kind: type[Organism], config: Config) -> set[str]:
    takes_any = kind.Settings.model_config.get("extra") == "allow"
    return set(config.task if takes_any else kind.Settings.model_fields)


def _fit_trait(table: dict[str, Any], old: Trait, *, has_founders: bool) -> None:
    """Narrowing a trait must not change its column's type, nor fail on the values that its founders had."""
    choices = table.get("choices")
    if old.type is float and isinstance(choices, list) and all(type(choice) is int for choice in choices):
        table["choices"] = [float(choice) for choice in choices]
    before = old.model_dump(mode="json")
    for key in ("initial", "grid") if has_founders else ():
        if table.get(key) is not None and table[key] == before[key]:
            try:
                validated(Trait, table)
            except InputError:
                table[key] = None


def _check_allowed(old: Config, new: Config, kind: type[Organism], who: str) -> None:
    def is_free(key: str) -> bool:
        if not key.startswith("task."):
            return False
        name = key.split(".")[1]
        # The user's own updated code may bring a key, or drop one.
        comes_or_goes = (
            name not in old.task or name not in new.task
        ) and old.organism not in loading.BUILT_IN
        return name in kind.training_settings or comes_or_goes

    if old.founders.checkpoints != new.founders.checkpoints:
        raise InputError(f"{who} cannot change founders.checkpoints: they are read when a run is made")
    check_can_distil(new, kind)
    keys = [key for key in differences(old, new) if key.startswith(_FIXED) and not is_free(key)]
    keys += [key for key in differences(old, new) if key in ("population.islands", "selection.sharing")]
    for name in old.traits | new.traits:
        if name not in old.traits or name not in new.traits:
            keys.append(f"traits.{name}")
        elif old.traits[name].type is not new.traits[name].type:
            keys.append(f"traits.{name}.kind")
    if keys:
        message = (
            f"{who} cannot change {', '.join(keys)}: that alters the table's columns or what its risk means"
        )
        if any(key.startswith("task.") for key in keys):
            free = ", ".join(sorted(kind.training_settings)) or "none"
            message += f". Of [task], only the keys in the organism's training_settings may change: {free}"
        raise InputError(message)


def _consequences(run: StoredRun, at: int, new: Config) -> Iterator[str]:
    rows = individuals.read_generation(run, at).to_pylist()
    for name, trait in new.traits.items():
        if outside := sum(not trait.allows(traits_in(row, new.traits)[name]) for row in rows):
            fate = "draw one of those at random" if trait.choices else "start from the nearest bound"
            yield (
                f"{name} must now be {trait.domain}. {outside} of the {len(rows)} individuals of generation "
                f"{at} have another value: they keep it and can be parents, and their children {fate}"
            )
    changed = changed_keys(run.config, new)
    for key in changed:
        if key.startswith("founders.") and not (key == "founders.steps" and new.total_shapes_rates):
            yield f"{key} has no effect, as the founders are already there"
    if "generations" in changed:
        yield stretched_schedule(new, at)


def stretched_schedule(config: Config, at: int) -> str:
    return (
        f"the schedule is laid over the whole run, so after generation {at} the rate jumps to where that of "
        f"{config.generations} generations would be"
    )
