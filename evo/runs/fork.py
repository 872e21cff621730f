"""A new run that branches from a generation of another."""

from collections.abc import Mapping, Sequence
from typing import Any

from ecology import InputError
from evo.engine.rows import fitness_under
from evo.engine.state import LoopState
from evo.errors import RunFailed, collecting_warnings, warn
from evo.locations import Located, Location, located
from evo.organisms import loading
from evo.runs import functions
from evo.runs.amend import base_name, changed_config
from evo.runs.replay import offer, with_weights
from evo.runs.verify import CheckpointChecker
from evo.storage import copies, individuals, retention, task_secrets
from evo.storage.backends.lease import lease_status
from evo.storage.drafts import new_run
from evo.storage.individuals import Row
from evo.storage.record import Origin, Record
from evo.storage.run import RECORD, StoredRun


@collecting_warnings()
def fork(
    run: Located,
    at: int,
    out: Located,
    *,
    overrides: Mapping[str, Any] | None = None,
    replay: bool = False,
) -> Location:
    """Make a run in `out` whose past is `run`'s up to generation `at`, ready to evolve; return its path.

    With `replay`, that generation's weights are made again if they were not kept. So they are without it
    if the run is live and has pruned them, and so are those of the best individual up to `at`.
    """
    source = StoredRun(run)
    is_live, last = lease_status(source).state == "running", individuals.last_sound_generation(source)
    rows = retention.weighted_rows(source, at) if last is not None and 0 <= at <= last else []
    if not rows:
        LoopState.read(source)  # If the table is damaged, this says so.
    is_whole = not retention.lacking(source, rows)
    if not (rows and (is_whole or replay or is_live)):
        listed = ", ".join(map(str, retention.whole_generations(source))) or "none"
        message = f"{run} has no weights for generation {at}; the generations available are: {listed}"
        raise InputError(f"{message}. {offer(source, rows)}" if rows else message)
    if not (is_whole or replay):
        warn(f"{run} has pruned generation {at} as it went on, so the fork makes its weights again")
    source.check_inputs(source.input_names())
    old = source.record
    kind = loading.stored(old.config.organism, source.code)
    config, secrets = changed_config(source, at, overrides or {}, kind, "a fork")
    functions.check_stored(config, kind, source.code)
    here = Origin(id=old.id, name=source.name, generation=at, changes=old.changes, **old.stretch_fields())
    compiled = old.compiled if config.resources.compile == old.config.resources.compile else None
    stack_size = old.stack_size if config.population.size == old.config.population.size else None
    settled = {"compiled": compiled, "stack_size": stack_size}
    record = Record(
        **old.stretch_fields() | settled | {"config": config, "base": base_name(old, config)},
        # Forking a fork before its own branch point leaves that branch out of the past.
        origins=tuple(origin.cut_at(at) for origin in (*old.origins, here)),
        format_1_until=min(old.format_1_until, at),
        best_since=min(old.best_since, at),
        ties_go_to_latest=old.ties_go_to_latest,
        device=old.device,
        moved_after=tuple(generation for generation in old.moved_after if generation < at),
        source=old.source,
        moved=old.moved,
        corpus_sha256=old.corpus_sha256,
        inputs_sha256=old.inputs_sha256,
    )
    task_secrets.remember(record.id, secrets)
    with new_run(located(out), record) as draft:
        copies.copy_weights(source, draft, rows)  # These go first, as a live run soon prunes them.
        copies.copy_inputs(source, draft)
        copies.copy_table(source, draft, at)
        copies.copy_curves(source, draft, at)
        _complete_weights(source, draft, rows, replay)
        # This comes last, as fitness sharing reads the scores in the checkpoints.
        copies.set_last_fitness(draft, fitness_under(draft, config, individuals.read_generation(draft, at)))
    return located(out)


def _complete_weights(source: StoredRun, draft: StoredRun, rows: list[Row], replay: bool) -> None:
    """Give the draft sound weights for `rows`, its last generation, for its best, and for what it keeps."""
    at, best = rows[0]["generation"], LoopState.read(draft).best
    assert best is not None  # No generation is committed without a finite risk.
    copied = retention.present(draft, rows)
    damage = CheckpointChecker(draft).damage(copied)
    if damage and not replay:
        cause = next(iter(damage.values())).replace(str(draft.path), str(source.path))
        raise InputError(f"cannot fork at generation {at}: {cause}")
    copies.drop_weights(draft, [row for row in copied if row["id"] in damage])
    earlier = [
        row
        for generation in retention.stored_generations(source)
        if generation < at and retention.keeps(draft.config.checkpoint, generation, at)
        for row in retention.weighted_rows(source, generation)
    ]
    _copy_sound(source, draft, [*earlier, *LoopState.read(draft).top])
    _make_again(source, draft, rows)
    try:
        _make_again(source, draft, [best])
    except (RunFailed, InputError) as error:
        draft.record = draft.record.model_copy(update={"best_since": at})
        warn(
            f"the fork's best individual is chosen from generation {at} on: {source.name} no longer has the "
            f"weights of individual {best['id']}, which was the best until then, and a replay fails ({error})"
        )


def _copy_sound(source: StoredRun, draft: StoredRun, rows: Sequence[Row]) -> list[Row]:
    """Copy those weights that the draft lacks and the original has undamaged. Returns whose they are."""
    lacking = retention.lacking(draft, rows)
    copies.copy_weights(source, draft, lacking)
    damage = CheckpointChecker(draft).damage(lacking)
    copies.drop_weights(draft, [row for row in lacking if row["id"] in damage])
    return [row for row in lacking if row["id"] not in damage]


def _make_again(source: StoredRun, draft: StoredRun, rows: list[Row]) -> None:
    """Replay those of a generation that the draft lacks. It does so in the draft, where nothing is pruned."""
    missing = retention.lacking(draft, rows)
    if not missing:
        return
    borrowed: list[Row] = []
    for generation in reversed(retention.stored_generations(source)):
        if generation < missing[0]["generation"]:
            ancestors = retention.parents(draft, generation)
            borrowed += _copy_sound(source, draft, ancestors)
            if not retention.lacking(draft, ancestors):
                break
    # Until the draft is published, it stands in for the original, under that one's settings.
    (draft.folder / RECORD).write_bytes(source.record.model_copy(update={"has_digests": False}).encoded())
    try:
        with with_weights(StoredRun(draft.path), missing, replay=True) as replayed:
            copies.copy_weights(replayed, draft, missing)
    finally:
        draft.store.remove(RECORD)
        copies.drop_weights(draft, borrowed)
