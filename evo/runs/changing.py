"""Other settings for a run that has a past: what a fork and `resume --set` may change, and what follows."""

from collections.abc import Iterator, Mapping
from typing import Any

from ecology import InputError
from evo.config import Config, changed_keys
from evo.errors import warn
from evo.organisms import fingerprint, loading
from evo.organisms.blame import blaming
from evo.organisms.interface import Organism
from evo.population.traits import fit_changed, traits_in
from evo.runs.allowed import check_change, check_eras, check_with_data
from evo.runs.definition import overridden, with_task
from evo.settings import validated
from evo.storage import individuals
from evo.storage.record import Record
from evo.storage.run import WEIGHTS, StoredRun


def changed_config(
    run: StoredRun, at: int, overrides: Mapping[str, Any], kind: type[Organism], who: str
) -> Config:
    """The config after generation `at`, which is -1 before the founders. `who` begins a refusal."""
    old = run.config
    tables = old.tables()
    # Updated code may have other settings. It gives the defaults of new ones.
    tables["task"] = {key: value for key, value in old.task.items() if key in _task_keys(kind, old)}
    tables = overridden(tables, overrides)
    fit_changed(tables["traits"], old.traits, has_founders=at >= 0)
    new = validated(Config, tables)
    has_new_keys = (
        old.organism not in loading.BUILT_IN and kind.Settings.model_fields.keys() - old.task.keys()
    )
    if new.task != old.task or has_new_keys:
        new = with_task(new, kind, new.task)
    check_change(old, new, kind, who)
    check_eras(new, kind)
    if new.generations < at:
        raise InputError(f"generations ({new.generations}) is a total, so it must be at least {at}")
    with blaming(f"the organism {new.organism} could not check its settings", run.code):
        check_with_data(new, kind, run.data, run.record.settings.rules)
    for key in sorted(fingerprint.mentioned(kind, "prepare") & old.task.keys() & new.task.keys()):
        if old.task[key] != new.task[key]:
            warn(f"prepare() reads task.{key} and is not run again, so what it made keeps the old value")
    if at >= 0:
        columns = individuals.read_generation(run, at).column_names
        objectives = [name for own in new.in_all_eras for name in own.selection.objectives]
        if unknown := [name for name in objectives if f"metric_{name}" not in columns]:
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
        if any(f"{key}.".startswith(f"{own}.") for era in new.eras for own in era.set):
            yield f"{key} holds only until an era sets it, and one does: change eras too"
        if key.startswith("founders.") and not (key == "founders.steps" and new.total_shapes_rates):
            yield f"{key} has no effect, as the founders are already there"
    if "generations" in changed:
        yield stretched_schedule(new, at)


def stretched_schedule(config: Config, at: int) -> str:
    return (
        f"the schedule is laid over the whole run, so after generation {at} the rate jumps to where that of "
        f"{config.generations} generations would be"
    )
