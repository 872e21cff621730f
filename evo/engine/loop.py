"""The generation loop. It plans, hands out births and commits; workers compute."""

import json
import math

import pyarrow as pa

from evo.config import Config
from evo.engine.births import Birth, Parent, Workers
from evo.engine.rows import Rows
from evo.engine.state import LoopState
from evo.errors import RunFailed
from evo.population.plan import Breeding, Candidates, Planned, plan_generation
from evo.population.traits import founder_traits
from evo.storage import individuals, retention
from evo.storage.record import GenerationSettings
from evo.storage.run import BASE_WEIGHTS, CALIBRATION, WEIGHTS, generation_weights
from evo.storage.writer import Writer


def recover(writer: Writer) -> LoopState:
    """Read the past, and finish what a crash left undone: remove uncommitted and unpruned weights."""
    state = LoopState.read(writer.run)
    retention.prune(writer, retention.stored_generations(writer.run), state.generation, state.best)
    return state


class Loop:
    def __init__(self, writer: Writer, workers: Workers) -> None:
        self._writer = writer
        self._workers = workers
        self._run = writer.run
        self._state = recover(writer)
        self._appender = individuals.Appender(writer)

    def run(self) -> None:
        while not self._state.complete:
            settings = self._next_settings()
            self._train_shared_models(settings.config)
            rows = Rows(self._run, settings.config, self._workers)
            while not self._state.complete and self._next_settings() == settings:
                self._next_generation(settings, rows)

    def _next_settings(self) -> GenerationSettings:
        return self._run.record.settings_at(self._state.generation + 1)

    def _train_shared_models(self, config: Config) -> None:
        traits = founder_traits(config.traits, config.seed, slot=0)
        if config.population.inherit == "base" and not self._run.store.exists(BASE_WEIGHTS):
            self._writer.notice("Training the base model.")
            self._workers.develop([Birth("base", traits | config.base.traits)])
            self._writer.store.flush(WEIGHTS)
        if config.ecology.measure and self._run.tau() is None:
            tau = self._workers.develop([Birth("calibration", traits)])[0].measurement.metrics["tau"]
            if not math.isfinite(tau):
                raise RunFailed("tau cannot be calibrated, as its model predicts NaN: give ecology.tau")
            self._writer.store.replace(CALIBRATION, json.dumps({"tau": tau}).encode())
            self._writer.notice(f"Calibrated tau = {tau:.3g}.")

    def _next_generation(self, settings: GenerationSettings, rows: Rows) -> None:
        state, config = self._state, settings.config
        generation = state.generation + 1
        breeding = Breeding(config.seed, config.population.size, config.traits, rows.selection)
        plan = plan_generation(breeding, generation, _candidates(config, state.last))
        births = _births(config, generation, plan, state.last)
        table = rows.table(births, self._workers.develop(births), state.last)
        self._writer.store.flush(generation_weights(generation))
        self._appender.commit(generation, table)
        former_best = state.best["generation"] if state.best else generation
        state.add(table)
        expired = {generation - config.checkpoint.keep_last, former_best}
        retention.prune(self._writer, sorted(expired), generation, state.best)


def _candidates(config: Config, last: pa.Table | None) -> Candidates | None:
    if last is None:
        return None
    traits = {name: last[f"trait_{name}"].to_pylist() for name in config.traits}
    return Candidates(last["risk"].to_numpy(), traits)


def _births(config: Config, generation: int, plan: list[Planned], last: pa.Table | None) -> list[Birth]:
    """The plan, with ids and with the checkpoint that each individual starts from."""
    rows = [] if last is None else last.select(["id", "weights_sha256"]).to_pylist()
    first_id = rows[-1]["id"] + 1 if rows else 0
    births = []
    for slot, planned in enumerate(plan):
        parent, parent_id = None, None
        if planned.parent_slot is not None:
            row = rows[planned.parent_slot]
            parent_id = row["id"]
            if config.population.inherit == "weights" or planned.role == "elite":
                parent = Parent(generation - 1, planned.parent_slot, row["weights_sha256"])
        births.append(
            Birth(planned.role, planned.traits, first_id + slot, generation, slot, parent, parent_id)
        )
    return births
