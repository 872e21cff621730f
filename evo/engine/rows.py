"""From a generation's births and their outcomes to its rows of the table."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import ecology
from ecology import InputError
from evo.config import Config
from evo.engine import behaviour
from evo.engine.births import Birth, Measurement, Outcome, Workers
from evo.engine.plan import SCORES, candidates
from evo.errors import RunFailed, way_to_mend
from evo.population import eras, islands, plan, selection
from evo.population.selection import Selection
from evo.storage import individuals
from evo.storage.individuals import BEFORE_MUTATION, Row
from evo.storage.run import StoredRun


def resolved_selection(run: StoredRun, config: Config) -> Selection:
    """The config's selection, with the default ceiling filled in: twice the excess of merging everything."""
    chosen = config.selection
    if chosen.form != "linear" or chosen.ceiling is not None:
        return chosen
    worlds = run.ecology()
    return chosen.model_copy(update={"ceiling": 2 * ecology.excess(worlds, [worlds.worlds]).excess})


def fitness_under(run: StoredRun, config: Config, generation: pa.Table) -> NDArray[np.float64]:
    """A generation's fitness is a claim about the next, so it follows what a run's config is in that one."""
    try:
        return _fitness(run, config.at(generation["generation"][0].as_py() + 1), generation)
    except RunFailed as error:
        raise InputError(str(error)) from error


def _fitness(run: StoredRun, following: Config, generation: pa.Table) -> NDArray[np.float64]:
    breeding = following.breeding(resolved_selection(run, following))
    try:
        return plan.fitness(breeding, candidates(run, following, generation))
    except RunFailed as error:
        raise RunFailed(f"in generation {generation['generation'][0].as_py()}, {error}") from None


def _taken_over(births: Sequence[Birth], last: pa.Table | None) -> dict[int, Row]:
    """Return, by slot, the columns that unevaluated elites take from their parents' rows."""
    parents = {birth.slot: birth.parent.slot for birth in births if birth.keeps_metrics and birth.parent}
    if last is None or not parents:
        return {}
    kept = [
        name for name in last.column_names if name.startswith(("risk", "metric_", "partition", "distances"))
    ]
    rows = last.select(kept).take(list(parents.values())).to_pylist()
    # Nothing mutates in an elite.
    return {slot: row | {BEFORE_MUTATION: row["risk"]} for slot, row in zip(parents, rows, strict=True)}


def as_committed(table: pa.Table, hashes: Sequence[str | None], now: float) -> pa.Table:
    """A generation's rows with their checkpoints' hashes, and the time of the commit."""
    table = table.select([name for name in table.column_names if name != SCORES])
    for name, values in {"weights_sha256": hashes, "time_committed": [now] * len(table)}.items():
        place = table.schema.get_field_index(name)
        table = table.set_column(place, name, pa.array(values, table.field(place).type))
    return table


class Rows:
    """Makes the rows of the generations that one config governs."""

    def __init__(self, run: StoredRun, config: Config, workers: Workers) -> None:
        self._run, self._config, self._workers = run, config, workers
        self.selection = resolved_selection(run, config)
        self._later = [own.selection for own in run.config.in_all_eras if own.selection != config.selection]
        self._worlds = run.ecology().worlds if config.ecology.measure else ()

    def table(self, births: Sequence[Birth], outcomes: Sequence[Outcome], last: pa.Table | None) -> pa.Table:
        """A row for each birth, but for what `as_committed` adds. It has the columns of `last`."""
        sound = [slot for slot, outcome in enumerate(outcomes) if outcome.error is None]
        if not sound:
            raise RunFailed(
                f"every individual of generation {births[0].generation} failed, so none can be a parent; "
                f"{births[0]}: {outcomes[0].error}{way_to_mend(self._run.code)}"
            )
        sound = [slot for slot in sound if not births[slot].keeps_metrics]
        measured = self._scored([outcomes[slot].measurement for slot in sound])
        if before := [outcome.before_mutation for outcome in outcomes if outcome.before_mutation]:
            for row, earlier in zip(measured, self._scored(before), strict=True):
                row[BEFORE_MUTATION] = earlier["risk"]
        schema = self._schema([births[slot] for slot in sound], measured, last)
        unmeasured = {name: math.nan for name in schema.names if name.startswith(("risk", "metric_"))}
        by_slot = dict(zip(sound, measured, strict=True)) | _taken_over(births, last)
        scored = [by_slot.get(slot) or unmeasured | {"error": o.error} for slot, o in enumerate(outcomes)]
        homes = islands.of_slots(len(births), self._config.population.islands).tolist()
        traits, era = self._config.traits, eras.number(self._config.eras, births[0].generation)
        for row, birth, outcome in zip(scored, births, outcomes, strict=True):
            row |= {f"trait_{name}": traits[name].to_cell(value) for name, value in birth.traits.items()}
            row |= {
                "id": birth.id,
                "generation": birth.generation,
                "slot": birth.slot,
                "parent_id": birth.parent_id,
                "donor_ids": list(birth.donors),
                "island": homes[birth.slot],
                "era": era,
                "strength": birth.strength,
                "time_train": outcome.train_seconds,
                "time_evaluate": outcome.evaluate_seconds,
            }
        table = self._with_scores(pa.Table.from_pylist(scored, schema), births, outcomes)
        fitness = _fitness(self._run, self._run.record.settings_at(births[0].generation + 1).config, table)
        return table.set_column(table.column_names.index("fitness"), "fitness", pa.array(fitness))

    def _with_scores(self, table: pa.Table, births: Sequence[Birth], outcomes: Sequence[Outcome]) -> pa.Table:
        if not self.selection.sharing:
            return table
        scores = [outcome.measurement.scores for outcome in outcomes]
        counts = {len(own): birth for own, birth in zip(scores, births, strict=True) if own is not None}
        if len(counts) > 1:
            said = " and ".join(f"{count} for {birth}" for count, birth in list(counts.items())[:2])
            raise RunFailed(f"selection.sharing needs the same cases for all, but evaluate() gave {said}")
        return table.append_column(SCORES, pa.array(scores, pa.large_list(pa.float64())))

    def _scored(self, measurements: Sequence[Measurement]) -> list[Row]:
        """The columns that follow from measurements: metrics, the induced partition, and the risk."""
        metrics = [dict(measurement.metrics) for measurement in measurements]
        rows: list[Row] = [{} for _ in measurements]
        if self._worlds:
            tau = self._run.tau()
            assert tau is not None
            induced = [behaviour.induced_partition(self._worlds, m.distances, tau) for m in measurements]
            distinct = sorted({found[0] for found in induced if found})
            excess = dict(zip(distinct, self._workers.excesses(distinct), strict=True))
            for row, own, found, measurement in zip(rows, metrics, induced, measurements, strict=True):
                partition, classes = found or (None, math.nan)
                row |= {"partition": partition, "distances": measurement.distances}
                own |= {"classes": classes, "excess": excess[partition] if partition else math.nan}
        for row, own in zip(rows, metrics, strict=True):
            row |= {f"metric_{name}": value for name, value in own.items()}
            row["risk"] = selection.risk(self.selection, own)
            for later in self._later:  # So that a misspelt objective does not wait for its era.
                selection.risk(later, own)
        return rows

    def _schema(self, births: Sequence[Birth], rows: Sequence[Row], last: pa.Table | None) -> pa.Schema:
        """The first founder fixes the metrics, and everybody must report the same."""

        def metrics(columns: Sequence[str] | Row) -> set[str]:
            return {name.removeprefix("metric_") for name in columns if name.startswith("metric_")}

        expected = metrics(rows[0] if last is None else last.column_names)
        for birth, row in zip(births, rows, strict=True):
            if differing := metrics(row) ^ expected:
                raise RunFailed(
                    f"{birth} and the first founder differ in metrics ({', '.join(sorted(differing))}): "
                    "evaluate() must return the same names every time"
                )
        if last is None:
            return individuals.schema(self._run.config, sorted(expected))
        return pa.schema(field for field in last.schema if field.name != SCORES)
