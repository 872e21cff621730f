"""The worker: it takes births through their steps on one device, and hands their checkpoints to the store."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from evo.engine import steps
from evo.engine.births import Birth, Outcome
from evo.engine.checkpoints import Checkpoints, Save
from evo.engine.devices import reproducible
from evo.engine.failures import ON_ERROR, naming_failures
from evo.engine.instances import Instances
from evo.engine.steps import Step, Work
from evo.storage.record import GenerationSettings
from evo.storage.writer import Writer


class Worker:
    def __init__(self, writer: Writer, device: torch.device, heartbeat: Callable[[], None]) -> None:
        """`heartbeat` is called at each sign of progress."""
        self._writer, self._device, self._heartbeat = writer, device, heartbeat
        self._checkpoints = Checkpoints(writer)
        self._instances = Instances(writer, device, heartbeat)

    def develop(self, births: Sequence[Birth]) -> list[Outcome]:
        """An outcome for each birth, in order, with its checkpoint written. All are of one generation."""
        record, first = self._writer.run.record, births[0]
        settings = record.settings_at(first.generation) if first.is_individual else record.settings
        stack_size = self._instances.under(settings).stack_size
        attempt = partial(
            ON_ERROR[settings.config.development.on_error], partial(self._develop_stack, settings)
        )
        outcomes: dict[int, Outcome] = {}
        with reproducible(self._device, settings.config.resources.threads):
            for stack in _stacks(births, stack_size):
                outcomes |= zip((birth.slot for birth in stack), attempt(stack), strict=True)
        return [outcomes[birth.slot] for birth in births]

    def _develop_stack(self, settings: GenerationSettings, births: Sequence[Birth]) -> list[Outcome]:
        started, organism = time.perf_counter(), self._instances.under(settings)
        stack = [Work(birth, organism, settings, self._checkpoints) for birth in births]
        with self._instances.guarding_data(births):
            for work in stack:
                self._take(work, steps.steps_of(work.birth, settings).before_training)
            self._heartbeat()
            with naming_failures(self._writer, births):
                steps.train(stack)
            train_seconds = (time.perf_counter() - started) / len(stack)
            inherited = settings.config.population.inherit == "weights"
            with self._checkpoints.saving(len(stack), cache=inherited) as save:
                return [self._evaluate_and_save(work, train_seconds, save) for work in stack]

    def _evaluate_and_save(self, work: Work, train_seconds: float, save: Save) -> Outcome:
        started = time.perf_counter()
        self._take(work, steps.steps_of(work.birth, work.settings).after_training)
        seconds = train_seconds, time.perf_counter() - started
        sha256, nan_weights = None, False
        if checkpoint := work.checkpoint:
            save(work.birth, checkpoint)
            sha256, nan_weights = checkpoint.sha256, checkpoint.has_nan()
        measured = work.measurement, work.before_mutation
        return Outcome(sha256, *measured, *seconds, nan_weights=nan_weights, warnings=work.warnings)

    def _take(self, work: Work, chosen: Sequence[Step]) -> None:
        self._heartbeat()
        with naming_failures(self._writer, [work.birth]):
            for step in chosen:
                step(work)


def _stacks(births: Sequence[Birth], stack_size: int) -> Iterator[list[Birth]]:
    """Births that train together, in stacks of even size. Elites do not train."""
    yield from ([birth] for birth in births if birth.role == "elite")
    training = [birth for birth in births if birth.role != "elite"]
    count = math.ceil(len(training) / stack_size)
    for index in range(count):
        yield training[len(training) * index // count : len(training) * (index + 1) // count]
