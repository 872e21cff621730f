"""The generation loop. It decides and commits; workers compute."""

import json
import math
import time
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

import ecology
from evo import behaviour, selection
from evo.births import Birth, Measurement, Outcome, Parent, Workers
from evo.errors import RunFailed
from evo.history import History
from evo.randomness import stream
from evo.selection import Selection
from evo.storage import individuals, retention
from evo.storage.folder import RunFolder
from evo.storage.individuals import Row
from evo.storage.writer import Writer
from evo.traits import founder_traits, mutated_traits


def resolved_selection(run: RunFolder) -> Selection:
    """The run's selection, with the default ceiling filled in: twice the excess of merging everything."""
    chosen = run.config.selection
    if chosen.form != "linear" or chosen.ceiling is not None:
        return chosen
    worlds = run.ecology()
    return chosen.model_copy(update={"ceiling": 2 * ecology.excess(worlds, [worlds.worlds]).excess})


def tidy(writer: Writer) -> History:
    """Read the past, and finish what a crash left undone: remove uncommitted and unpruned weights."""
    history = History.read(writer.run)
    retention.prune(writer, retention.stored_generations(writer.run), history.generation, history.best)
    return history


class Loop:
    def __init__(self, writer: Writer, workers: Workers) -> None:
        self._writer = writer
        self._workers = workers
        self._run = writer.run
        self._config = writer.run.config
        self._selection = resolved_selection(writer.run)
        self._worlds = writer.run.ecology().worlds if self._config.ecology.measure else ()
        self._history = tidy(writer)
        self._appender = individuals.Appender(writer)

    def run(self) -> None:
        self._train_shared_models()
        while not self._history.complete:
            self._next_generation()

    def _train_shared_models(self) -> None:
        config = self._config
        traits = founder_traits(config.traits, config.seed, slot=0)
        if config.population.inherit == "base" and not self._run.base_weights.exists():
            self._writer.notice("Training the base model.")
            self._workers.develop([Birth("base", traits | config.base.traits)])
            self._writer.sync(self._run.weights)
        if config.ecology.measure and self._run.tau() is None:
            tau = self._workers.develop([Birth("calibration", traits)])[0].measurement.metrics["tau"]
            if not math.isfinite(tau):
                raise RunFailed("tau cannot be calibrated, as its model predicts NaN: give ecology.tau")
            self._writer.commit(self._run.calibration_file, json.dumps({"tau": tau}).encode())
            self._writer.notice(f"Calibrated tau = {tau:.3g}.")

    def _next_generation(self) -> None:
        history, writer = self._history, self._writer
        generation = history.generation + 1
        parent_ids, births = self._children(generation) if generation else self._founders()
        weights = self._run.generation_weights(generation)
        writer.make_folder(weights)
        table = self._table(parent_ids, births, self._workers.develop(births))
        writer.sync(weights)
        writer.sync(weights.parent)
        self._appender.commit(generation, table)
        former_best = history.best["generation"] if history.best else generation
        history.add(table)
        expired = {generation - self._config.checkpoint.keep_last, former_best}
        retention.prune(writer, sorted(expired), generation, history.best)

    def _founders(self) -> tuple[list[int | None], list[Birth]]:
        config = self._config
        slots = range(config.population.size)
        births = [
            Birth("founder", founder_traits(config.traits, config.seed, s), id=s, slot=s) for s in slots
        ]
        return [None] * len(births), births

    def _children(self, generation: int) -> tuple[list[int | None], list[Birth]]:
        config, last = self._config, self._history.last
        assert last is not None
        rows, rng = last.to_pylist(), stream(config.seed, "parents", generation)
        drawn = selection.draw(self._selection, last["risk"].to_numpy(), config.population.size, rng)
        births = []
        for slot, offspring in enumerate(drawn):
            row = rows[offspring.parent_slot]
            traits = {name: row[f"trait_{name}"] for name in config.traits}
            if offspring.role == "child":
                traits = mutated_traits(config.traits, traits, config.seed, generation, slot)
            parent = None
            if config.population.inherit == "weights" or offspring.role == "elite":
                parent = Parent(row["generation"], row["slot"], row["weights_sha256"])
            births.append(Birth(offspring.role, traits, rows[-1]["id"] + 1 + slot, generation, slot, parent))
        return [rows[offspring.parent_slot]["id"] for offspring in drawn], births

    def _table(
        self, parent_ids: Sequence[int | None], births: Sequence[Birth], outcomes: Sequence[Outcome]
    ) -> pa.Table:
        scored = self._scored([outcome.measurement for outcome in outcomes])
        if before := [outcome.before_mutation for outcome in outcomes if outcome.before_mutation]:
            for row, earlier in zip(scored, self._scored(before), strict=True):
                row["metric_risk_before_mutation"] = earlier["risk"]
        try:
            fitness = selection.fitness(
                self._selection, np.array([row["risk"] for row in scored]), len(births)
            )
        except RunFailed as error:
            raise RunFailed(f"in generation {births[0].generation}, {error}") from None
        schema, now = self._schema(births, scored), time.time()
        for row, parent_id, birth, outcome in zip(scored, parent_ids, births, outcomes, strict=True):
            row |= {f"trait_{name}": value for name, value in birth.traits.items()}
            row |= {
                "id": birth.id,
                "generation": birth.generation,
                "slot": birth.slot,
                "parent_id": parent_id,
                "fitness": fitness[birth.slot],
                "weights_sha256": outcome.sha256,
                "time_train": outcome.train_seconds,
                "time_evaluate": outcome.evaluate_seconds,
                "time_committed": now,
            }
        return pa.Table.from_pylist(scored, schema)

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
            row["risk"] = selection.risk(self._selection, own)
        return rows

    def _schema(self, births: Sequence[Birth], rows: Sequence[Row]) -> pa.Schema:
        """The first founder fixes the metrics, and everybody must report the same."""

        def metrics(columns: Sequence[str] | Row) -> set[str]:
            return {name.removeprefix("metric_") for name in columns if name.startswith("metric_")}

        last = self._history.last
        expected = metrics(rows[0] if last is None else last.column_names)
        for birth, row in zip(births, rows, strict=True):
            if differing := metrics(row) ^ expected:
                raise RunFailed(
                    f"{birth} and the first founder differ in metrics ({', '.join(sorted(differing))}): "
                    "evaluate() must return the same names every time"
                )
        return individuals.schema(self._config, sorted(expected)) if last is None else last.schema
