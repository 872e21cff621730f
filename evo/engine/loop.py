"""The generation loop. It plans, hands out births and commits; workers compute."""

import copy
import json
import math
import time
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np

from evo.engine.births import DIVERGED, Birth, Description, Keeping, Measurement, Outcome, Parent, Workers
from evo.engine.commits import Committer, Trained
from evo.engine.dispatch import CheckpointLost, Dispatcher
from evo.engine.plan import births_after, matches
from evo.engine.progress import Progress
from evo.engine.rows import Rows, fitness_under
from evo.engine.state import LoopState
from evo.engine.symptoms import Symptoms
from evo.errors import RunFailed
from evo.population.traits import founder_traits, traits_in
from evo.storage import individuals, retention
from evo.storage.backends.lease import LAST_SECONDS
from evo.storage.record import GenerationSettings, Settled
from evo.storage.run import ANSWERS, CALIBRATION, WEIGHTS
from evo.storage.writer import Writer


def recover(writer: Writer) -> LoopState:
    """Read the past, and finish what a crash left undone, in the weights and after a change of settings."""
    run = writer.run
    individuals.add_late_columns(writer)
    state = LoopState.read(run)
    if run.record.format_1_until > state.generation:
        writer.amend(format_1_until=state.generation)
    retention.prune(writer, retention.stored_generations(run), state.generation, state.top)
    if state.last is not None:
        fitness = fitness_under(run, run.config, state.last)
        if not np.allclose(fitness, state.last["fitness"], rtol=1e-9, atol=0):  # CPUs differ in the last bit.
            individuals.replace_last_fitness(writer, fitness)
    return state


class Loop:
    def __init__(
        self,
        writer: Writer,
        workers: Workers,
        commits: Executor | None = None,
        *,
        writes_all: bool = False,
    ) -> None:
        """`commits` runs each commit: by default, a thread does. With `writes_all`, none is passed over."""
        self._writer, self._workers = writer, workers
        self._run = writer.run
        self._state = recover(writer)
        writer.ensure_digests()
        self._dispatcher = Dispatcher(workers, writer.run.config)
        commits, notes = (commits or ThreadPoolExecutor(1, name) for name in ("committer", "progress"))
        self._progress = Progress(writer, self._dispatcher.seconds, workers.now, notes)
        unsaved = 0 if writes_all else writer.run.config.checkpoint.unsaved_seconds
        self._committer = Committer(writer, self._state, self._dispatcher, commits, self._progress, unsaved)

    def run(self, deadline: float = math.inf, on_progress: Callable[[], None] = lambda: None) -> bool:
        """True once the run is complete; False if another generation would end after the deadline.

        That is on this process's monotonic clock. At least one generation is made, whatever it takes.
        """
        self._committer.on_commit, has_time = on_progress, True
        self._progress.begin(self._state.generation)
        inspected = [self._settings_after(self._state)]
        described = self._inspect(inspected[0])
        while has_time and not self._state.complete:
            if (settings := self._settings_after(self._state)) not in inspected:
                described = self._inspect(settings)
                inspected.append(settings)
            self._settle_compiling(settings)
            on_progress()
            self._train_shared_models(settings)
            try:
                has_time = self._evolve(settings, deadline)
            except BaseException:
                self._commit_what_is_trained()
                raise
            finally:
                self._progress.write(self._state.generation)
        if described.has_answers:
            self._store_answers()
        return self._state.complete

    def _settings_after(self, state: LoopState) -> GenerationSettings:
        return self._run.record.settings_at(state.generation + 1)

    def _evolve(self, settings: GenerationSettings, deadline: float) -> bool:
        """Makes the generations that these settings govern. Returns whether there is time for more."""
        self._dispatcher.records_errors = settings.config.development.on_error == "record"
        rows = Rows(self._run, settings.config, self._workers)
        symptoms = Symptoms(rows.selection, settings.config.generations)
        trained, has_time = copy.copy(self._state), True
        while True:
            try:
                if not has_time or trained.complete or self._settings_after(trained) != settings:
                    self._committer.finish()
                    return has_time
                started, generation = time.monotonic(), trained.generation + 1
                began, keeping = self._workers.now(), self._committer.keeping(generation)
                births = births_after(self._run, trained.last, settings, rows.selection)
                made = self._dispatcher.develop(births, self._committer.finish_if_ready, keeping)
                outcomes = [one.outcome for one in made]
                if settings.config.evaluation.opponents:
                    outcomes = self._after_matches(births, outcomes, keeping)
                table = rows.table(births, outcomes, trained.last)
                trained.add(table)
                seconds = self._workers.now() - began
                self._committer.add(
                    Trained(generation, table, made, outcomes, symptoms, seconds), trained.top
                )
                has_time = 2 * time.monotonic() - started <= deadline
            except CheckpointLost:
                self._committer.give_up(trained.generation + 1)
                trained, has_time = copy.copy(self._state), True

    def _after_matches(self, births: list[Birth], outcomes: list[Outcome], keeping: Keeping) -> list[Outcome]:
        """Return the outcomes with the measurements that the individuals get against each other."""
        sound = [slot for slot, outcome in enumerate(outcomes) if outcome.error is None]
        if not sound:
            return outcomes
        diverged = {slot for slot in sound if outcomes[slot].measurement.metrics[DIVERGED]}
        sound = [slot for slot in sound if slot not in diverged] or sound
        played = self._dispatcher.develop(
            matches(self._run, births, sound), self._committer.finish_if_ready, keeping
        )
        first, after = played[0].outcome.measurement, list(outcomes)
        undefined = Measurement(dict.fromkeys(first.metrics, math.nan), [math.nan] * len(first.distances))
        for slot in diverged:
            after[slot] = replace(outcomes[slot], measurement=undefined)
        for slot, match in zip(sound, (one.outcome for one in played), strict=True):
            warnings = [*outcomes[slot].warnings, *match.warnings]
            after[slot] = replace(
                outcomes[slot],
                measurement=match.measurement,
                evaluate_seconds=match.evaluate_seconds,
                warnings=warnings,
            )
        return after

    def _commit_what_is_trained(self) -> None:
        """An error or a stop in one generation does not cost the one before."""
        self._committer.on_commit = lambda: None
        self._dispatcher.drop_unfinished()
        self._run.store.wait_out_outages(LAST_SECONDS)
        with suppress(CheckpointLost, RunFailed):
            self._committer.finish()

    def _alone(self, birth: Birth) -> Outcome:
        """Do a birth that makes no individual, and return its outcome once its checkpoint is written."""
        settled = Settled(birth.settled.is_compiled, self._run.record.stack_size)
        birth = replace(birth, before=self._state.generation + 1, settled=settled)
        while True:
            with suppress(CheckpointLost):
                (made,) = self._dispatcher.develop([birth])
                self._dispatcher.await_stored([made])
                made.writes.result()
                return made.outcome

    def _inspect(self, settings: GenerationSettings) -> Description:
        config = settings.config
        outcome = self._alone(Birth("inspection", founder_traits(config.traits, config.seed, slot=0)))
        assert outcome.description is not None
        if size := outcome.description.unsettled_size:
            self._settle_stacks(size, outcome.description.takes_its_share)
            return self._inspect(settings)
        for message in outcome.warnings:
            self._writer.warn(message)
        self._dispatcher.organism = outcome.description
        self._committer.forecast.begin(outcome.description, self._state.generation)
        return outcome.description

    def _settle_stacks(self, size: int, takes_its_share: bool) -> None:
        """A row's bits depend on the size of its stack, so that is chosen once and stored with the run."""
        if takes_its_share:
            size = min(size, math.ceil(self._run.config.population.size / self._workers.wanted()))
            self._writer.notice(
                f"A stack has up to {size} rows. "
                f"To make the run again to the bit, set resources.stack_size = {size}."
            )
        self._writer.amend(stack_size=size)

    def _settle_compiling(self, settings: GenerationSettings) -> None:
        """Compiled code rounds differently, so the choice is made once and stored with the run."""
        config = settings.config
        if self._run.record.compiled is not None:
            return
        if config.resources.compile is False:
            self._writer.amend(compiled=False)
            return
        outcome = self._alone(Birth("trial", founder_traits(config.traits, config.seed, slot=0)))
        reason = outcome.error or outcome.not_compiled
        self._writer.amend(compiled=reason is None)
        if reason is None:
            self._writer.notice(
                "The run is compiled. To make it again to the bit, set resources.compile = true."
            )
        elif config.resources.compile == "auto":
            self._writer.notice(f"The run is not compiled, as {reason}.")
        else:
            self._writer.warn(f"resources.compile is true, but the run is not compiled, as {reason}")

    def _store_answers(self) -> None:
        """A worker makes them, as the report runs no model. The run is whole without them."""
        best = self._state.best
        assert best is not None
        parent = Parent(best["generation"], best["slot"], best["weights_sha256"])
        try:
            outcome = self._alone(Birth("winning", traits_in(best, self._run.config.traits), parent=parent))
        except RunFailed as error:
            self._writer.warn(f"the report will lack the winner's answers, as {error}")
        else:
            self._writer.store.replace(
                ANSWERS, json.dumps({"id": best["id"], "answers": outcome.answers}).encode()
            )

    def _train_shared_models(self, settings: GenerationSettings) -> None:
        config = settings.config
        traits = founder_traits(config.traits, config.seed, slot=0)
        if config.population.inherit == "base" and not self._run.store.exists(settings.base):
            self._writer.notice("Training the base model.")
            self._alone(
                Birth("base", traits | config.base.traits, settled=Settled(bool(self._run.record.compiled)))
            )
            self._writer.store.flush(WEIGHTS)
        if config.ecology.measure and self._run.tau() is None:
            tau = self._alone(Birth("calibration", traits)).measurement.metrics["tau"]
            if not math.isfinite(tau):
                raise RunFailed("tau cannot be calibrated, as its model predicts NaN: give ecology.tau")
            calibration = json.dumps({"tau": tau}).encode()
            self._writer.add_digests(CALIBRATION, {CALIBRATION: calibration})
            self._writer.store.replace(CALIBRATION, calibration)
            self._writer.notice(f"Calibrated tau = {tau:.3g}.")
