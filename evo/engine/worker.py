"""The worker: it takes births through their steps on one device, and hands their checkpoints to the store."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import groupby, zip_longest

import torch

from evo.engine import steps
from evo.engine.births import Batch, Birth, Outcome, Parent
from evo.engine.checkpoints import Borrow, Checkpoints
from evo.engine.devices import noting_nondeterminism, reproducible
from evo.engine.failures import ON_ERROR, naming_failures
from evo.engine.heap import keep_freed_memory
from evo.engine.instances import Instances
from evo.engine.steps import Step
from evo.engine.work import Work
from evo.organisms.interface import Organism
from evo.storage.record import GenerationSettings
from evo.storage.writer import Writer


class Worker:
    def __init__(
        self,
        writer: Writer,
        device: torch.device,
        heartbeat: Callable[[], None],
        savers: Executor | None = None,
        cores: int = 1,
    ) -> None:
        """`heartbeat` is called at each sign of progress. `cores` counts if above `resources.threads`."""
        keep_freed_memory()
        self._writer, self._device, self._heartbeat = writer, device, heartbeat
        self.checkpoints = Checkpoints(writer, savers)
        self._instances = Instances(writer, device, heartbeat, cores)

    def develop(self, batch: Batch, borrow: Borrow = lambda ticket: None) -> list[Outcome]:
        """An outcome for each birth, in order.

        Their checkpoints may still be being written: `checkpoints.stored` says when they are.
        """
        record, births, first = self._writer.run.record, batch.births, batch.births[0]
        settings = record.settings_at(first.generation if first.is_individual else first.before)
        organism = self._instances.under(settings)
        attempt = partial(
            ON_ERROR[settings.config.development.on_error],
            partial(self._develop_stack, settings, borrow, batch.upcoming),
        )
        outcomes: dict[int, Outcome] = {}
        resources = settings.config.resources
        try:
            with reproducible(self._device, resources.threads, resources.deterministic):
                for stack in _stacks(births, organism):
                    outcomes |= zip((birth.slot for birth in stack), attempt(stack), strict=True)
        finally:
            self.checkpoints.send()
        return [outcomes[birth.slot] for birth in births]

    def _develop_stack(
        self, settings: GenerationSettings, borrow: Borrow, upcoming: Parent | None, births: Sequence[Birth]
    ) -> list[Outcome]:
        started, organism = time.perf_counter(), self._instances.under(settings)
        builder, merge = self._instances.builder, self._instances.merge
        stack = [Work(b, organism, settings, builder, merge, self.checkpoints, borrow) for b in births]
        with stack[0].storing:
            self.checkpoints.make_room(births)
        routes = [steps.steps_of(birth, settings) for birth in births]
        with self._instances.guarding_data(births):
            for work, route in zip(stack, routes, strict=True):
                self._take(work, route.before_training)
            self._heartbeat()
            if upcoming:
                self.checkpoints.expect(upcoming, borrow)
            if routes[0].trains and len(stack[0].life.learning_rates):
                with naming_failures(self._writer, births), noting_nondeterminism(stack[0].warnings):
                    steps.train(stack)
            seconds = time.perf_counter() - started - sum(work.storing.seconds for work in stack)
            if organism._evo_evaluates_stacks:
                self._evaluate_together(stack, routes)
            else:
                for work, chosen in _after_training(stack, routes):
                    self._evaluate(work, chosen)
        for work in stack:
            if work.checkpoint:
                with work.storing:
                    has_heirs = settings.config.passes_on_weights
                    self.checkpoints.save(work.birth, work.checkpoint, has_heirs=has_heirs)
        return [work.outcome(train_seconds=seconds / len(stack)) for work in stack]

    def _evaluate_together(self, stack: Sequence[Work], routes: Sequence[steps.Steps]) -> None:
        """Each takes its steps up to its next evaluation, and waits there for the others."""
        for turn, parts in enumerate(zip_longest(*(route.between_evaluations() for route in routes))):
            going = [(work, part) for work, part in zip(stack, parts, strict=True) if part is not None]
            started = time.perf_counter()
            if turn:
                with (
                    naming_failures(self._writer, [work.birth for work, _ in going]),
                    noting_nondeterminism(stack[0].warnings),
                ):
                    steps.evaluate_together([work for work, _ in going])
            each = (time.perf_counter() - started) / len(going)
            for work, part in going:
                work.evaluate_seconds += each
                self._evaluate(work, part)

    def _evaluate(self, work: Work, chosen: Sequence[Step]) -> None:
        started, storage_before = time.perf_counter(), work.storing.seconds
        self._take(work, chosen)
        work.evaluate_seconds += time.perf_counter() - started - (work.storing.seconds - storage_before)

    def _take(self, work: Work, chosen: Sequence[Step]) -> None:
        self._heartbeat()
        with naming_failures(self._writer, [work.birth]), noting_nondeterminism(work.warnings):
            for step in chosen:
                step(work)


def _after_training(
    stack: Sequence[Work], routes: Sequence[steps.Steps]
) -> Iterator[tuple[Work, Sequence[Step]]]:
    """Where they cannot tell, all take a step before any takes the next, while the caches hold its code."""
    paths = [route.after_training for route in routes]
    if len(stack) == 1 or not stack[0].builder.makes_plain_models:
        yield from zip(stack, paths, strict=True)
        return
    for turn in zip_longest(*paths):
        yield from ((work, [step]) for work, step in zip(stack, turn, strict=True) if step)


def _stacks(births: Sequence[Birth], organism: Organism) -> Iterator[list[Birth]]:
    """Births that train together: as the organism fixes them, or in stacks of even size. Elites do not."""
    yield from ([birth] for birth in births if birth.role == "elite")
    training = [birth for birth in births if birth.role != "elite"]
    if rows := organism._evo_stack_rows:
        training.sort(key=lambda birth: birth.slot)
        yield from (list(stack) for _, stack in groupby(training, lambda birth: birth.slot // rows))
        return
    count = math.ceil(len(training) / organism.stack_size)
    for index in range(count):
        yield training[len(training) * index // count : len(training) * (index + 1) // count]
