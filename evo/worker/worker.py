"""The worker takes births through their steps on one device, and hands their checkpoints to the store."""

import gc
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import TypeVar

import torch

from evo.engine.births import Batch, Birth, Outcome
from evo.errors import RunFailed
from evo.organisms.blame import blaming
from evo.storage.record import GenerationSettings
from evo.storage.writer import Writer
from evo.trainers.faults import is_fault_of_the_device
from evo.trainers.frozen import FrozenTensors
from evo.trainers.process import reproducible
from evo.trainers.trainer import Trainer
from evo.worker.cache import Borrow, CheckpointCache
from evo.worker.device import DeterministicMode, needs_deterministic_mode
from evo.worker.failures import ON_ERROR, naming_failures
from evo.worker.instance import Instance
from evo.worker.steps import STEPS, steps_of
from evo.worker.work import Work

Result = TypeVar("Result")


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
        self._writer, self._device, self._heartbeat = writer, device, heartbeat
        self.checkpoints = CheckpointCache(writer, device, savers)
        self._open = partial(
            Instance, writer, frozen=FrozenTensors(writer, device), heartbeat=heartbeat, cores=cores
        )
        self._instance: Instance | None = None
        self._mode = DeterministicMode()
        self._has_warned_of_data = False
        self.instance_for(writer.run.record.settings)

    def instance_for(self, settings: GenerationSettings) -> Instance:
        """Return the organism's instance for these settings. Raises InputError if it cannot be loaded."""
        if self._instance is None or self._instance.settings != settings:
            self._instance, resources = None, settings.config.resources
            failing = blaming("the trial of stacks failed", self._writer.run.code, RunFailed)
            with reproducible(self._device, resources.threads), failing:
                is_needed = needs_deterministic_mode(self._device, resources)
                self._instance, _ = self._mode.run(partial(self._open, settings), is_needed=is_needed)
        return self._instance

    def develop(self, batch: Batch, borrow: Borrow = lambda ticket: None) -> list[Outcome]:
        """Return an outcome for each birth, in order.

        Their checkpoints may still be being written: `checkpoints.stored` says when they are.
        """
        first = batch.births[0]
        settings = self._writer.run.record.settings_at(
            first.generation if first.is_individual else first.before
        )
        instance = self.instance_for(settings)
        instance.settle(first.settled.stack_size)
        develop = partial(
            ON_ERROR[settings.config.development.on_error],
            partial(self._develop_group, instance, batch, borrow),
        )
        outcomes: dict[int, Outcome] = {}
        try:
            with reproducible(self._device, settings.config.resources.threads):
                for group in _groups(batch, instance):
                    outcomes |= zip((birth.slot for birth in group), develop(group), strict=True)
        finally:
            self.checkpoints.flush()
        return [outcomes[birth.slot] for birth in batch.births]

    def _develop_group(
        self, instance: Instance, batch: Batch, borrow: Borrow, births: Sequence[Birth]
    ) -> list[Outcome]:
        config, started = instance.settings.config, time.perf_counter()
        self.checkpoints.make_room(births, batch.keeping)
        waited = time.perf_counter() - started
        is_compiled = births[0].settled.is_compiled or births[0].role == "trial"
        is_needed = needs_deterministic_mode(self._device, config.resources, is_compiled)
        take_steps = partial(self._take_steps, instance, batch, borrow, births)
        with naming_failures(self._writer, births):
            if births[0].settled.is_compiled:
                # Graphs hold for the mode that they were made in, so it must follow from the warm-up alone.
                warm_up = partial(
                    self._with_all_memory, partial(instance.trainer_for(births[0]).set_compiled, True)
                )
                DeterministicMode().run(partial(_compile, warm_up), is_needed=is_needed)
            group, warnings = self._with_all_memory(partial(self._mode.run, take_steps, is_needed=is_needed))
            if warnings and births[0].role == "trial":
                instance.reopen()
            group[0].warnings += warnings
            started, made = (
                time.perf_counter(),
                [(work.birth, work.checkpoint) for work in group if work.checkpoint],
            )
            self._with_all_memory(
                partial(
                    self.checkpoints.save,
                    made,
                    has_heirs=config.passes_on_weights,
                    copies=group[0].trainer.lends_its_memory,
                )
            )
            group[0].seconds["storage"] += waited + time.perf_counter() - started
        return [work.outcome() for work in group]

    def _with_all_memory(self, attempt: Callable[[], Result]) -> Result:
        """Checkpoints that wait on the device must never be why a birth runs out of memory."""
        try:
            return attempt()
        except torch.OutOfMemoryError:
            if not self.checkpoints.leave_device():
                raise
        gc.collect()  # The traceback's frames held the tensors of the first attempt.
        return attempt()

    def _take_steps(
        self, instance: Instance, batch: Batch, borrow: Borrow, births: Sequence[Birth]
    ) -> list[Work]:
        """Take each step for all the births that have it, before the next step."""
        trainer = instance.trainer_for(births[0])
        trainer.set_compiled(births[0].settled.is_compiled)
        group = [
            Work(birth, position, instance, trainer, self.checkpoints, borrow, batch.upcoming)
            for position, birth in enumerate(births)
        ]
        by_step = defaultdict(list)
        for work in group:
            for step in steps_of(work.birth, instance.settings.config):
                by_step[step].append(work)
        try:
            for step, counts_as in STEPS.items():
                if takers := by_step.get(step):
                    self._heartbeat()
                    started = time.perf_counter()
                    step(takers)
                    seconds = (time.perf_counter() - started) / len(takers)
                    for work in takers:
                        work.seconds[counts_as] += seconds
        except (Exception, SystemExit):
            self._restore_data(instance)
            raise
        # An elite that keeps its metrics runs none of the organism's code.
        changed = None if births[0].keeps_metrics else self._restore_data(instance)
        if changed and len(births) > 1:
            raise RunFailed(
                f"the organism changes {changed} in place, so the lives of a stack would depend on "
                "each other: work on a copy, or set stack_size = 1"
            )
        return group

    def _restore_data(self, instance: Instance) -> str | None:
        """If the organism has changed a prepared array, open it anew and return that array's name."""
        name = instance.changed_data()
        if name:
            instance.reopen()
            if not self._has_warned_of_data:
                self._has_warned_of_data = True
                self._writer.warn(
                    f"the organism changes {name} in place: it is read anew for each individual, which costs "
                    "time. Work on a copy"
                )
        return name


def _compile(warm_up: Callable[[], None]) -> None:
    """Compile, unless that is done. A failure is not an individual's, as the run's trial went well."""
    try:
        warm_up()
    except RunFailed:
        raise
    except Exception as error:
        if is_fault_of_the_device(error):
            raise
        cause = str(error).strip().partition("\n")[0]
        raise RunFailed(
            f"this run is compiled, but a worker cannot compile it ({cause}): "
            "`resume --set resources.compile=false` goes on without"
        ) from error


def _groups(batch: Batch, instance: Instance) -> list[list[Birth]]:
    """Return the births that go together. Elites do not train, so they go with none but other elites."""
    kinds: dict[tuple[Trainer, bool], dict[int, Birth]] = defaultdict(dict)
    for birth in batch.births:
        kinds[instance.trainer_for(birth), birth.role == "elite"][birth.slot] = birth
    groups = []
    for (trainer, are_elites), births in kinds.items():
        are_alone = batch.one_at_a_time or (are_elites and not trainer.rows)
        slots = [[slot] for slot in births] if are_alone else trainer.groups(list(births))
        groups += [[births[slot] for slot in group] for group in slots]
    return groups
