"""Other settings or updated code for a run that has a past, from its next generation on."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ecology import InputError
from evo.config import Config, changed_keys
from evo.engine.loop import recover
from evo.engine.rows import fitness_under
from evo.engine.state import LoopState
from evo.errors import RunFailed, collected_warnings, collecting_warnings, warn
from evo.locations import Located
from evo.organisms import loading
from evo.organisms.blame import blaming
from evo.organisms.interface import Organism
from evo.organisms.loops.organism import LoopOrganism
from evo.organisms.package import Packed, pack
from evo.organisms.sources import package_files, root_of, top
from evo.population import eras
from evo.population.traits import fit_changed, traits_in
from evo.runs import functions
from evo.runs.create import check_data_holds
from evo.runs.definition import GivenOrganism, check_change, check_eras, check_with_data, overridden
from evo.runs.status import described_change
from evo.runs.task import known_keys, with_task
from evo.runs.verify import lost_rows
from evo.settings import validated
from evo.storage import code, individuals, retention, task_secrets
from evo.storage.backends.lease import at_rest
from evo.storage.record import Change, Record
from evo.storage.run import WEIGHTS, StoredRun
from evo.storage.stacks import read_individual
from evo.storage.task_secrets import Secrets, with_secrets
from evo.storage.writer import Writer


@collecting_warnings()
def amend(
    run: Located,
    *,
    overrides: Mapping[str, Any] | None = None,
    update_code: bool = False,
    organism: GivenOrganism | None = None,
) -> None:
    """Change what a fork may change, in a run that is not running. `evolve` then goes on with it.

    `update_code` takes the organism's code anew from where it came from, and `organism` from this class.
    A change that is refused raises InputError, and leaves the run as it was.
    """
    stored = StoredRun(run)
    if lost := lost_rows(stored):
        raise RunFailed(lost)
    with at_rest(stored) as writer:
        _amend(writer, overrides or {}, update_code, organism)
        for message in collected_warnings():
            writer.warn(message)


def with_total(run: StoredRun, generations: int) -> Config:
    """The run's config with another total of generations. Raises InputError if it has passed that."""
    config = validated(Config, run.config.model_dump() | {"generations": generations})
    if generations < (reached := LoopState.read(run).generation):
        raise InputError(f"{run.name} has reached generation {reached}, so its total cannot be {generations}")
    return config


def set_total(writer: Writer, generations: int) -> None:
    config, at = with_total(writer.run, generations), individuals.last_generation(writer.run)
    if at is not None and changed_keys(writer.run.config, config):
        writer.warn(stretched_schedule(config, at))
        _record_change(writer, at, {"config": config})
    else:
        writer.amend(config=config)


def _amend(
    writer: Writer, overrides: Mapping[str, Any], update_code: bool, given: GivenOrganism | None
) -> None:
    run, record = writer.run, writer.run.record
    state = recover(writer)
    name, packed = record.config.organism, None
    if given is not None:
        kind = loading.checked(given)
        name = loading.reference(kind)
        packed = pack(kind, name, root_of(kind.__module__), from_memory=True)
    elif update_code:
        kind, root = _from_source(run)
        packed = pack(kind, name, root, from_memory=False)
    else:
        kind = loading.stored(name, run.code)
    config, secrets = changed_config(run, state.generation, overrides, kind, "a resume", bool(packed))
    task_secrets.remember(record.id, secrets)
    config = config.model_copy(update={"organism": name})
    if state.last and (lacking := individuals.lacking_columns(state.last, config)):
        raise InputError(
            f"a resume cannot give a run's table the column {lacking[0].name}, which this needs: fork it"
        )
    if packed:
        packed = functions.together(packed, functions.sources(config, kind, _source_folders(run)))
    else:
        functions.check_stored(config, kind, run.code)
    if packed and not packed.files:
        raise InputError(
            f"{name} is installed, so the run has no copy to update: each start takes it as it is"
        )
    fitness = None if state.last is None else fitness_under(run, config, state.last)

    fields: dict[str, Any] = {"config": config, "base": base_name(record, config)}
    if packed and _is_new(run, packed):
        _check_fits(run, state, config, packed)
        fields |= {"code": code.write(writer, packed.files), "code_sha256": packed.class_sha256}
        fields["source"] = packed.source and str(packed.source)
    elif packed:
        warn(f"the code of {name} is as the run has it, so there is nothing to update")
    if "code" in fields or config.resources.compile != record.config.resources.compile:
        fields["compiled"] = None  # It is settled anew.
    if "code" in fields:
        fields["stack_size"] = None
    if "code" not in fields and not changed_keys(record.config, config):
        writer.amend(config=config)
        return
    # In this order, a reader that sees the change finds the new fitness. After a crash, `recover` undoes it.
    if fitness is not None:
        individuals.replace_last_fitness(writer, fitness)
    _record_change(writer, state.generation, fields)
    recover(writer)


def _record_change(writer: Writer, at: int, fields: Mapping[str, Any]) -> None:
    record = writer.run.record
    writer.amend(changes=(*record.changes, Change(generation=at, **record.stretch_fields())), **fields)
    writer.notice(f"{described_change(writer.run.record.changes_made()[-1])}.")


def _from_source(run: StoredRun) -> tuple[type[Organism], Path | None]:
    name, files = run.config.organism, code.read(run, run.record)
    if code.PICKLED_CLASS in files:
        raise InputError(
            f"{name} was stored from a notebook or a script, not from a module's file: "
            "give the new class to evo.amend(run, organism=...)"
        )
    folders, package = _source_folders(run), top(name.partition(":")[0])
    if not package_files(run.code, package):  # It is installed.
        return loading.find(name)[0], None
    if not any(package_files(folder, package) for folder in folders):
        looked = " or in ".join(map(str, dict.fromkeys(folders)))
        raise InputError(f"the module {package} is not in {looked}: resume from the folder that has it")
    return loading.find(name, folders)


def _source_folders(run: StoredRun) -> list[Path]:
    """Return where the code may lie. A run need not know the folder that it came from."""
    return [*([Path(run.record.source)] if run.record.source else []), Path.cwd()]


def _is_new(run: StoredRun, packed: Packed) -> bool:
    if packed.class_sha256:  # Equal classes do not give equal pickles.
        return packed.version != code.stored_version(run, run.record)
    return packed.files != code.read(run, run.record)


def _check_fits(run: StoredRun, state: LoopState, config: Config, packed: Packed) -> None:
    """The new code must load as a worker would load it, and take the weights that the run has."""
    with loading.unpacked(config.organism, packed.files) as kind:
        if state.last is None:
            return
        row = retention.weighted_rows(run, state.generation)[0]
        checkpoint = read_individual(run, row)
        with (
            blaming(f"the new code of {config.organism} cannot go on with this run", None),
            torch.random.fork_rng([]),
        ):
            config = with_secrets(config, kind.Settings, task_secrets.of_run(run.record.id))
            organism = loading.instance(kind, config, run.data, torch.device("cpu"))
            model: Any = loading.restored_model(organism, row, checkpoint)
            if isinstance(organism, LoopOrganism):
                organism.try_loading(model)
            named = {f"metric_{name}" for name in organism.metrics or ()}
        if new := sorted(named - set(state.last.column_names)):
            raise InputError(
                f"the new code reports {new[0].removeprefix('metric_')}, for which the run has no column"
            )


def changed_config(
    run: StoredRun,
    at: int,
    overrides: Mapping[str, Any],
    kind: type[Organism],
    who: str,
    has_new_code: bool = False,
) -> tuple[Config, Secrets]:
    """Return the config after generation `at`, which is -1 before the founders, and its secrets.

    `who` begins a refusal.
    """
    old = run.config
    tables = old.tables()
    # Updated code may have other settings. It gives the defaults of new ones.
    tables["task"] = known_keys(kind.Settings, old.task)
    tables = overridden(tables, overrides)
    fit_changed(tables["traits"], old.traits, has_founders=at >= 0)
    new = validated(Config, tables)
    secrets = task_secrets.of_run(run.record.id)
    task, in_clear = task_secrets.hidden(kind.Settings, old.task)
    has_new_keys = (
        old.organism not in loading.BUILT_IN and kind.Settings.model_fields.keys() - old.task.keys()
    )
    if new.task != old.task or in_clear or has_new_keys:
        new, secrets = with_task(new, kind, new.task, secrets)
    old = old.model_copy(update={"task": task})
    # An installed organism's code may have changed at any time.
    check_change(old, new, kind, who, has_new_code=has_new_code or not run.code.exists())
    if new.eras != old.eras:
        eras.check_effective(new.eras)
    check_eras(new, kind, secrets)
    if new.generations < at:
        raise InputError(f"generations ({new.generations}) is a total, so it must be at least {at}")
    with blaming(f"the organism {new.organism} could not check its settings", run.code):
        check_with_data(new, kind, run.data, secrets)
    check_data_holds(old, new.in_all_eras, kind, secrets)
    if at >= 0:
        columns = individuals.read_generation(run, at).column_names
        objectives = [name for own in new.in_all_eras for name in own.selection.objectives]
        if unknown := [name for name in objectives if f"metric_{name}" not in columns]:
            raise InputError(
                f"selection.objectives needs the metric {unknown[0]!r}, which the run does not have"
            )
        for message in _consequences(run, at, new):
            warn(message)
    return new, secrets


def base_name(record: Record, new: Config) -> str:
    """Under other `[base]` settings a run trains another base model, and keeps the one that its past had."""
    if new.base == record.config.base:
        return record.base
    return f"{WEIGHTS}/base-{len(record.past) + 1}.safetensors"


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
        is_past = key.startswith("founders.") or (eras.is_for_founders(key) and changed[key][1] is not None)
        if is_past and not (key == "founders.steps" and new.total_shapes_rates):
            yield f"{key} has no effect, as the founders are already there"
    if "generations" in changed:
        yield stretched_schedule(new, at)


def stretched_schedule(config: Config, at: int) -> str:
    return (
        f"the schedule is laid over the whole run, so after generation {at} the rate jumps to where that of "
        f"{config.generations} generations would be"
    )
