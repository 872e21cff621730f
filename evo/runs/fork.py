"""A new run that branches from a generation of another."""

from collections.abc import Mapping
from typing import Any

from ecology import InputError
from evo.engine.rows import fitness_under
from evo.engine.state import LoopState
from evo.locations import Located, Location, located
from evo.organisms import loading
from evo.runs import functions
from evo.runs.amend import base_name, changed_config
from evo.runs.replay import offer, with_weights
from evo.runs.verify import generation_damage
from evo.storage import copies, individuals, retention
from evo.storage.drafts import new_run
from evo.storage.record import Origin, Record
from evo.storage.run import StoredRun


def fork(
    run: Located,
    at: int,
    out: Located,
    *,
    overrides: Mapping[str, Any] | None = None,
    replay: bool = False,
) -> Location:
    """Make a run in `out` whose past is `run`'s up to generation `at`, ready to evolve; return its path.

    With `replay`, that generation's weights are made again if they were not kept.
    """
    source = StoredRun(run)
    available, last = retention.whole_generations(source), individuals.last_sound_generation(source)
    rows = retention.weighted_rows(source, at) if last is not None and 0 <= at <= last else []
    if not rows and last != individuals.last_generation(source):
        LoopState.read(source)  # It names the damage.
    if at not in available and not (replay and rows):
        listed = ", ".join(map(str, available)) or "none"
        message = f"{run} has no weights for generation {at}; the generations available are: {listed}"
        raise InputError(f"{message}. {offer(source, rows)}" if rows else message)
    old = source.record
    kind = loading.stored(old.config.organism, source.code)
    config = changed_config(source, at, overrides or {}, kind, "a fork")
    functions.check_stored(config, kind, source.code)
    here = Origin(id=old.id, name=source.name, generation=at, changes=old.changes, **old.stretch_fields())
    compiled = old.compiled if config.resources.compile == old.config.resources.compile else None
    record = Record(
        **old.stretch_fields() | {"config": config, "base": base_name(old, config), "compiled": compiled},
        # Forking a fork before its own branch point leaves that branch out of the past.
        origins=tuple(origin.cut_at(at) for origin in (*old.origins, here)),
        format_1_until=min(old.format_1_until, at),
        source=old.source,
        corpus_sha256=old.corpus_sha256,
        inputs_sha256=old.inputs_sha256,
    )
    with new_run(located(out), record) as draft, with_weights(source, rows, replay=replay) as source:
        if damage := generation_damage(source, at):
            raise InputError(f"cannot fork at generation {at}: {damage[0]}")
        copies.copy_inputs(source, draft)
        copies.copy_table(
            source, draft, at, fitness_under(source, config, individuals.read_generation(source, at))
        )
        copies.copy_weights(source, draft, at, LoopState.read(draft).best)
    return located(out)
