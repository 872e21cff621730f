"""The generation loop. It plans, hands out births and commits; workers compute."""

import json
import math
import time
from collections.abc import Callable

import numpy as np

from evo.config import Config
from evo.engine.births import Birth, Workers
from evo.engine.planning import births_after
from evo.engine.rows import Rows, fitness_under
from evo.engine.state import LoopState
from evo.engine.symptoms import Symptoms
from evo.errors import RunFailed
from evo.population.traits import founder_traits
from evo.storage import individuals, retention
from evo.storage.record import GenerationSettings
from evo.storage.run import CALIBRATION, WEIGHTS, generation_weights
from evo.storage.writer import Writer


def recover(writer: Writer) -> LoopState:
    """Read the past, and finish what a crash left undone, in the weights and after a change of settings."""
    run = writer.run
    if run.config.development.on_error == "record":
        individuals.add_error_column(writer)
    state = LoopState.read(run)
    retention.prune(writer, retention.stored_generations(run), state.generation, state.best)
    if state.last is not None:
        fitness = fitness_under(run, run.config, state.last)
        if not np.allclose(fitness, state.last["fitness"], rtol=1e-9, atol=0):  # CPUs differ in the last bit.
            individuals.replace_last_fitness(writer, fitness)
    return state


class Loop:
    def __init__(self, writer: Writer, workers: Workers) -> None:
        self._writer = writer
        self._workers = workers
        self._run = writer.run
        self._state = recover(writer)
        self._appender = individuals.Appender(writer)

    def run(self, deadline: float = math.inf, on_progress: Callable[[], None] = lambda: None) -> bool:
        """True once the run is complete; False if another generation would end after the deadline.

        That is on this process's monotonic clock. At least one generation is made, whatever it takes.
        """
        while not self._state.complete:
            settings = self._next_settings()
            self._inspect(settings.config)
            on_progress()
            self._train_shared_models(settings)
            rows = Rows(self._run, settings.config, self._workers)
            symptoms = Symptoms(rows.selection, settings.config.generations)
            while not self._state.complete and self._next_settings() == settings:
                started = time.monotonic()
                self._next_generation(settings, rows, symptoms)
                on_progress()
                if 2 * time.monotonic() - started > deadline:
                    return self._state.complete
        return True

    def _next_settings(self) -> GenerationSettings:
        return self._run.record.settings_at(self._state.generation + 1)

    def _inspect(self, config: Config) -> None:
        birth = Birth("inspection", founder_traits(config.traits, config.seed, slot=0))
        for message in self._workers.develop([birth])[0].warnings:
            self._writer.warn(message)

    def _train_shared_models(self, settings: GenerationSettings) -> None:
        config = settings.config
        traits = founder_traits(config.traits, config.seed, slot=0)
        if config.population.inherit == "base" and not self._run.store.exists(settings.base):
            self._writer.notice("Training the base model.")
            self._workers.develop([Birth("base", traits | config.base.traits)])
            self._writer.store.flush(WEIGHTS)
        if config.ecology.measure and self._run.tau() is None:
            tau = self._workers.develop([Birth("calibration", traits)])[0].measurement.metrics["tau"]
            if not math.isfinite(tau):
                raise RunFailed("tau cannot be calibrated, as its model predicts NaN: give ecology.tau")
            self._writer.store.replace(CALIBRATION, json.dumps({"tau": tau}).encode())
            self._writer.notice(f"Calibrated tau = {tau:.3g}.")

    def _next_generation(self, settings: GenerationSettings, rows: Rows, symptoms: Symptoms) -> None:
        state, config = self._state, settings.config
        generation = state.generation + 1
        births = births_after(state.last, settings, rows.selection)
        outcomes = self._workers.develop(births)
        table = rows.table(births, outcomes, state.last)
        self._writer.store.flush(generation_weights(generation))
        self._appender.commit(generation, table)
        for message in symptoms.new(table, outcomes):
            self._writer.warn(message)
        former_best = state.best["generation"] if state.best else generation
        state.add(table)
        expired = {generation - config.checkpoint.keep_last, former_best}
        retention.prune(self._writer, sorted(expired), generation, state.best)
