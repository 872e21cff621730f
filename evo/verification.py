"""Checking a run: the table's invariants, the checkpoints' hashes, and Redis against Parquet."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ecology import InputError
from evo.errors import RunFailed
from evo.history import History
from evo.storage import individuals, retention
from evo.storage.folder import RunFolder, read_arrays
from evo.storage.individuals import Row
from evo.storage.lease import standing
from evo.storage.weights import Checkpoint, DamagedCheckpoint


@dataclass(frozen=True)
class Verdict:
    problems: list[str]
    advice: str | None
    """How to go on, if the newest checkpoint is damaged."""


def verify(run: RunFolder, redis_url: str | None = None, rebuild_redis: bool = False) -> Verdict:
    """It may be used on a live run."""
    try:
        if problems := [*_table_problems(run), *filter(None, [lost_rows(run)])]:
            return Verdict(problems, None)
        _read_inputs(run)
    except InputError as error:
        return Verdict([str(error)], None)
    history = History.read(run)
    damage = _checkpoint_problems(run, history)
    problems = [problem for found in damage.values() for problem in found]
    if redis_url:
        from evo.storage.redis_audit import audit

        problems += audit(run, redis_url, rebuild_redis)
    return Verdict(problems, _advice(run) if damage.get(history.generation) else None)


def lost_rows(run: RunFolder) -> str | None:
    """What shows that the table's end is missing, as after a partial copy, and never after a crash."""
    # In this order, a live run's table is at least as new as the rest.
    newest, finished = max(retention.stored_generations(run), default=0), standing(run).state == "finished"
    last = individuals.last_generation(run)
    following = 0 if last is None else last + 1
    cut_short = finished and following <= run.config.generations and not History.read(run).complete
    if newest > following or cut_short:
        file = individuals.block_file(run, following)
        return f"the run reached generation {following}, but {file} lacks it: restore that. {_advice(run)}"
    return None


def _read_inputs(run: RunFolder) -> None:
    """Each reader raises InputError for a damaged file."""
    read_arrays(run.data)
    if run.config.ecology.measure:
        run.ecology()
        run.tau()


def check_resumable(run: RunFolder) -> None:
    """Raise RunFailed, with the way to go on, if the next generation's parents cannot be read."""
    _read_inputs(run)
    config, last = run.config, individuals.last_generation(run)
    needed = config.population.inherit == "weights" or config.selection.elites
    if last is not None and needed and (damage := generation_damage(run, last)):
        raise RunFailed(f"{damage[0]}. {_advice(run)}")


def generation_damage(run: RunFolder, generation: int) -> list[str]:
    return _damage(run, individuals.read_generation(run, generation).to_pylist())


def _damage(run: RunFolder, rows: list[Row]) -> list[str]:
    problems = []
    for row in rows:
        try:
            Checkpoint.read(run.weights_of(row), row["weights_sha256"])
        except DamagedCheckpoint as error:
            problems.append(f"individual {row['id']} (generation {row['generation']}): {error}")
    return problems


def _advice(run: RunFolder) -> str:
    for generation in reversed(retention.whole_generations(run)):
        if not generation_damage(run, generation):
            old, new = shlex.quote(str(run.path)), shlex.quote(f"{run.path}-recovered")
            command = f"evoctl fork {old} --at {generation} --out {new}"
            return f"Go on from the newest sound checkpoint with: {command}"
    return "No generation has sound weights for all its individuals, so nothing can be forked from it."


def _checkpoint_problems(run: RunFolder, history: History) -> dict[int, list[str]]:
    """By generation; the base model's are under -1."""
    # What a fork's original had pruned is not owed.
    first_owed = run.record.origins[-1].generation if run.record.origins else 0

    def owed(row: Row, past: History) -> bool:
        kept = retention.keeps(run.config.checkpoint, row["generation"], past.generation)
        return row["generation"] >= first_owed and (kept or row["id"] == (past.best or row)["id"])

    damage: dict[int, list[str]] = {}
    stored = set(retention.stored_generations(run))
    for generation in range(history.generation + 1):
        is_best = history.best is not None and generation == history.best["generation"]
        if (
            generation in stored
            or is_best
            or retention.keeps(run.config.checkpoint, generation, history.generation)
        ):
            rows = individuals.read_generation(run, generation).to_pylist()
            if _damage(run, [row for row in rows if owed(row, history) or run.weights_of(row).exists()]):
                now = History.read(run)  # A live run may have pruned them since.
                damage[generation] = _damage(
                    run, [r for r in rows if owed(r, now) or run.weights_of(r).exists()]
                )
    if run.base_weights.exists():
        try:
            Checkpoint.read(run.base_weights)
        except DamagedCheckpoint as error:
            damage[-1] = [f"the base model: {error} (delete it, and `resume` trains it again)"]
    return damage


def _table_problems(run: RunFolder) -> Iterator[str]:
    schema, previous, generation = None, None, 0
    for path in individuals.block_files(run):
        block = individuals.read_block(path)
        schema = schema or block.schema
        if block.schema != schema:
            yield f"{path} has other columns than the first file"
            return
        for table in individuals.generations(block):
            if table["generation"][0].as_py() != generation or path != individuals.block_file(
                run, generation
            ):
                yield f"generation {generation} is missing from {individuals.block_file(run, generation)}"
                return
            size = run.record.selection_config(generation - 1).population.size
            yield from (f"generation {generation}: {p}" for p in _generation_problems(table, previous, size))
            previous, generation = table, generation + 1


def _generation_problems(table: pa.Table, previous: pa.Table | None, size: int) -> Iterator[str]:
    first_id = 0 if previous is None else previous["id"][-1].as_py() + 1
    slots = np.arange(len(table))
    fitness, finite = table["fitness"].to_numpy(), np.isfinite(table["risk"].to_numpy())
    if len(table) != size:
        yield f"it has {len(table)} individuals instead of {size}"
    if not (np.array_equal(table["slot"], slots) and np.array_equal(table["id"], first_id + slots)):
        yield "ids and slots do not count up"
    if not (abs(fitness.mean() - 1) < 1e-9 and (fitness >= 0).all()):
        yield "fitness is negative somewhere or does not have mean 1"
    if fitness[~finite].any():
        yield "an individual without a finite risk has fitness"
    parents = table["parent_id"].fill_null(-1).to_numpy()
    possible = [-1] if previous is None else previous["id"].to_numpy()[previous["fitness"].to_numpy() > 0]
    if not np.isin(parents, possible).all():
        yield "a parent is not a fertile member of the generation before"
