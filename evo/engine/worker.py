"""The worker: it takes births through their steps on one device, and hands their checkpoints to the store."""

import math
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from evo.engine import steps
from evo.engine.births import Birth, Outcome
from evo.engine.checkpoints import Checkpoints, Save
from evo.engine.devices import reproducible
from evo.engine.failures import naming_failures
from evo.engine.steps import Step, Work
from evo.organisms.loading import open_organism
from evo.storage.record import GenerationSettings
from evo.storage.writer import Writer


class Worker:
    def __init__(self, writer: Writer, device: torch.device, heartbeat: Callable[[], None]) -> None:
        """`heartbeat` is called at each sign of progress."""
        self._writer, self._device, self._heartbeat = writer, device, heartbeat
        self._checkpoints = Checkpoints(writer)
        self._open(writer.run.record.settings)

    def develop(self, births: Sequence[Birth]) -> list[Outcome]:
        """An outcome for each birth, in order, with its checkpoint written. All are of one generation."""
        record, first = self._writer.run.record, births[0]
        settings = record.settings_at(first.generation) if first.is_individual else record.settings
        if settings != self._settings:
            self._open(settings)
        outcomes: dict[int, Outcome] = {}
        with reproducible(self._device, settings.config.resources.threads):
            for stack in self._stacks(births):
                outcomes |= zip((birth.slot for birth in stack), self._develop_stack(stack), strict=True)
        return [outcomes[birth.slot] for birth in births]

    def _open(self, settings: GenerationSettings) -> None:
        self._organism = open_organism(self._writer.run, self._device, settings)
        self._organism.heartbeat = self._heartbeat
        self._settings = settings

    def _stacks(self, births: Sequence[Birth]) -> Iterator[list[Birth]]:
        """Births that train together, in stacks of even size. Elites do not train."""
        yield from ([birth] for birth in births if birth.role == "elite")
        training = [birth for birth in births if birth.role != "elite"]
        count = math.ceil(len(training) / self._organism.stack_size)
        for index in range(count):
            yield training[len(training) * index // count : len(training) * (index + 1) // count]

    def _develop_stack(self, births: Sequence[Birth]) -> list[Outcome]:
        started = time.perf_counter()
        stack = [Work(birth, self._organism, self._checkpoints) for birth in births]
        for work in stack:
            self._take(work, steps.steps_of(work.birth, self._settings).before_training)
        self._heartbeat()
        with naming_failures(self._writer, births):
            steps.train(stack)
        train_seconds = (time.perf_counter() - started) / len(stack)
        inherited = self._settings.config.population.inherit == "weights"
        with self._checkpoints.saving(len(stack), cache=inherited) as save:
            return [self._evaluate_and_save(work, train_seconds, save) for work in stack]

    def _evaluate_and_save(self, work: Work, train_seconds: float, save: Save) -> Outcome:
        started = time.perf_counter()
        self._take(work, steps.steps_of(work.birth, self._settings).after_training)
        evaluate_seconds, sha256 = time.perf_counter() - started, ""
        if work.checkpoint:
            with naming_failures(self._writer, [work.birth]):
                save(work.birth, work.checkpoint)
            sha256 = work.checkpoint.sha256
        return Outcome(sha256, work.measurement, work.before_mutation, train_seconds, evaluate_seconds)

    def _take(self, work: Work, chosen: Sequence[Step]) -> None:
        self._heartbeat()
        with naming_failures(self._writer, [work.birth]):
            for step in chosen:
                step(work)
