"""The trainer for an `evo.Stacked`: each run of neighbouring slots trains as the rows of one table.

All rows run the code of the group's first model. That is right only if the loss is a pure function of its
model's tensors and its batch, which purity.py tries before this trainer is chosen.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from itertools import groupby
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from evo.population.traits import Traits
from evo.randomness import stream
from evo.trainers import trials
from evo.trainers.compiler import Compiler
from evo.trainers.faults import OnBehalfOf, Unstackable, is_fault_of_the_device, is_out_of_memory
from evo.trainers.models import Models
from evo.trainers.optimizers import MakeOptimizer
from evo.trainers.process import seed_from, seed_globals, seed_globals_with
from evo.trainers.snapshots import Snapshot, is_same, model_snapshot, snapshot
from evo.trainers.stack.batches import Batches, Form, moved, row_of
from evo.trainers.stack.operations import replace_in_graph, replacing_operations, unfused
from evo.trainers.stack.optimizers import TableAdamW, UserOptimizers, adamw_step
from evo.trainers.stack.table import Call, Table
from evo.trainers.trainer import Life, Trainee, Trainer


class StackTrainee(Trainee, Protocol):
    """The members of `evo.Stacked` that this trainer uses."""

    def draw_batch(self, traits: Traits, rng: np.random.Generator) -> Any: ...

    def batch_loss(self, model: Any, batch: Any) -> Tensor: ...

    def evaluation_batches(self) -> Iterable[Any]: ...

    def batch_metrics(self, model: Any, batch: Any) -> Mapping[str, Tensor]: ...


class StackTrainer(Trainer):
    organism: StackTrainee
    gives_host_state = False

    def __init__(
        self,
        organism: StackTrainee,
        models: Models,
        rows: int,
        make_optimizer: MakeOptimizer | None,
        *,
        evaluates_stacks: bool = False,
    ) -> None:
        """Without `make_optimizer`, the default AdamW steps all rows at once."""
        super().__init__(organism, models, rows)
        self.rows, self.evaluates_stacks, self._make_optimizer = rows, evaluates_stacks, make_optimizer
        self._table: Table | None = None
        self._compiler = Compiler(organism.device)
        self._is_compiled = False
        self._is_used: list[bool] = []
        """For each leaf of the table: whether the loss depends on it."""

    def groups(self, slots: Sequence[int]) -> list[Sequence[int]]:
        return [list(group) for _, group in groupby(sorted(slots), lambda slot: slot // self.rows)]

    def set_compiled(self, is_compiled: bool) -> None:
        if is_compiled and not self._compiler.is_warm:
            self._is_compiled, traits = False, trials.first_sound_traits(self)
            self.train([trials.sample_life(self, traits, steps=1)])  # This shows which leaves are used.
            self._compiled_gradients = self._compiler.compiled(
                Table.gradients, replay=True, whole=True, rewrite=replace_in_graph
            )
            self._compiled_adamw = self._compiler.compiled(adamw_step, replay=False, whole=True)
            self._is_compiled = True
            with self._compiler.warming_up():
                self.train([trials.sample_life(self, traits, trials.WARM_UP_STEPS)])
        self._is_compiled = is_compiled

    def train(self, lives: Sequence[Life]) -> None:
        for life in (life for life in lives if life.teachers):  # A child that distils trains alone.
            with OnBehalfOf(life.slot):
                super().train([life])
        by_row = {life.slot % self.rows: life for life in lives if not life.teachers}
        if by_row:
            with self._compiler.training() if self._is_compiled else nullcontext():
                self._train_rows(by_row)

    def evaluate(self, lives: Sequence[Life], seed: int) -> Iterator[Mapping[str, Any]]:
        if not self.evaluates_stacks:
            yield from super().evaluate(lives, seed)
            return
        by_row, parts = {life.slot % self.rows: life for life in lives}, []
        organism, table = self.organism, self._filled_table(by_row)
        for life in lives:
            life.model.eval()
        call = Call(self._metrics, lives[0].model)
        seed_globals_with(seed, organism.device)
        try:
            for batch in (moved(batch, organism.device) for batch in organism.evaluation_batches()):
                with (
                    self._refusing_changes([call.model]),
                    self._blaming(by_row, lambda model, _, batch=batch: self._metrics(model, batch)),  # type: ignore[misc]
                    unfused(call.model),
                    replacing_operations(),
                ):
                    metrics, assigned = table.call_rows(call, table.tensors(), batch, "same")
                if assigned:
                    raise Unstackable(f"evaluation assigns to {min(assigned)}")
                parts.append(metrics)
                organism.heartbeat()
        except Unstackable as error:
            error.remedy = "With stack_evaluation = False each is evaluated alone"
            raise
        metrics = averaged(parts, organism.config.selection.sharing)
        yield from ({name: values[row] for name, values in metrics.items()} for row in by_row)

    def _train_rows(self, lives: Mapping[int, Life]) -> None:
        config, first = self.organism.config, next(iter(lives.values()))
        models = {row: life.model for row, life in lives.items()}
        form, table = self._form, self._filled_table(lives)
        call = Call(self.organism.batch_loss, first.model)
        dropout = (
            seed_from(stream(config.seed, "stack dropout", first.generation, first.slot // self.rows)) // 2
        )
        watched = list(models.values()) if self._make_optimizer else [first.model]
        with self._refusing_changes(watched), unfused(first.model):
            optimizer = self._optimizer(table, lives)
            for step, batch in enumerate(self._batches(lives, form)):
                seed_globals_with(dropout + step, self.organism.device)
                gradients = self._gradients(table, call, batch, lives)
                optimizer.step(step, gradients, self._is_used)
                self.organism.heartbeat()
            optimizer.finish()
        table.copy_to(models)

    def _optimizer(self, table: Table, lives: Mapping[int, Life]) -> TableAdamW | UserOptimizers:
        config = self.organism.config
        if self._make_optimizer:
            return UserOptimizers(table, lives, config, self._make_optimizer)
        return TableAdamW(table, lives, config, self._compiled_adamw if self._is_compiled else adamw_step)

    def _batches(self, lives: Mapping[int, Life], form: Form) -> Iterator[Any]:
        """Yield each step's batch for all rows. Each row draws for many steps in one turn."""
        organism, steps = self.organism, len(next(iter(lives.values())).learning_rates)
        at_once = form.steps_at_once(self.rows)
        for start in range(0, steps, at_once):
            count = min(at_once, steps - start)
            batches = Batches(form, count, self.rows, organism.device)
            for row, life in lives.items():
                rng = stream(organism.config.seed, f"draws {start}", life.generation, life.slot)
                seed_globals(rng, organism.device)
                with OnBehalfOf(life.slot):
                    for step in range(count):
                        batch = organism.draw_batch(life.traits, life.rng)
                        try:
                            batches.put(step, row, batch)
                        except Unstackable:  # If the loss cannot take it either, the error is this life's.
                            organism.batch_loss(life.model, moved(batch, organism.device))
                            raise
                organism.heartbeat()
            yield from batches.by_step(lives)

    def _gradients(self, table: Table, call: Call, batch: Any, lives: Mapping[int, Life]) -> Tensor:
        def alone(model: nn.Module, row: int) -> None:
            self.organism.batch_loss(model, row_of(batch, row)).backward()

        with self._blaming(lives, alone):
            if self._is_compiled:
                self._compiler.begin_step()
                gradients, _, assigned = self._compiled_gradients(table, call, batch)
            else:
                gradients, self._is_used, assigned = table.gradients(call, batch)
        table.assign(assigned)
        return gradients  # type: ignore[no-any-return]

    def _metrics(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        return {
            name: torch.as_tensor(value) for name, value in self.organism.batch_metrics(model, batch).items()
        }

    def _filled_table(self, lives: Mapping[int, Life]) -> Table:
        models = {row: life.model for row, life in lives.items()}
        if not all(map(self.models.is_resident, models.values())):
            raise Unstackable("build() gives models that differ in more than their parameters and buffers")
        if self._table is None:
            self._table = Table(next(iter(models.values())), self.rows, self.organism.device)
        self._table.fill(models)
        return self._table

    @cached_property
    def _form(self) -> Form:
        """It is that of the first founder that can draw, so that no batch's fit depends on its group."""
        config, error = self.organism.config, None
        for traits in trials.founders_traits(config):
            seed_globals(stream(config.seed, "draws"), self.organism.device)
            try:
                return Form(self.organism.draw_batch(traits, stream(config.seed, "shapes")))
            except Exception as raised:  # That founder's own birth reports it.
                error = raised
        raise Unstackable("none of the first founders can draw a batch") from error

    @contextmanager
    def _refusing_changes(self, models: Sequence[nn.Module]) -> Iterator[None]:
        """Raise Unstackable if the block leaves state outside the table, which all rows would share."""
        organism = self.organism
        attributes, befores = (
            snapshot(organism, depth=2),
            [model_snapshot(model, organism) for model in models],
        )
        yield
        check_unchanged(organism, attributes)
        for model, before in zip(models, befores, strict=True):
            now = model_snapshot(model, organism)
            for name in (name for name in before | now if before.get(name) != now.get(name)):
                raise Unstackable(f"it changes the model's attribute {name}")

    @contextmanager
    def _blaming(
        self, lives: Mapping[int, Life], alone: Callable[[nn.Module, int], object]
    ) -> Iterator[None]:
        """Turn an error in the block into Unstackable, unless a life's model meets one by itself too."""
        try:
            yield
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            if is_out_of_memory(error) or is_fault_of_the_device(error) or self._compiler.is_warming_up:
                raise
            assert self._table is not None
            self._table.copy_to({row: life.model for row, life in lives.items()})
            for row, life in lives.items():
                with OnBehalfOf(life.slot):
                    alone(life.model, row)
            said = " ".join(str(error).removeprefix("vmap: ").split()).partition(". ")[0].rstrip(".")
            raise Unstackable(f"torch says: {said}").with_traceback(error.__traceback__) from error


def check_unchanged(organism: object, attributes: Snapshot) -> None:
    if not is_same(attributes, snapshot(organism, depth=2)):
        raise Unstackable("it changes an attribute of the organism: put what the loss needs into the batch")


def averaged(parts: Sequence[Mapping[str, Tensor]], sharing: str | None) -> dict[str, Tensor]:
    """Return each metric's mean by row, from its values [row, ...] in each batch.

    The metric that `sharing` names keeps all its values, as [row, case].
    """
    if not parts:
        raise ValueError("evaluation_batches() gave no batch")
    metrics = {}
    for name in parts[0]:
        values = torch.cat([part[name].reshape(len(part[name]), -1) for part in parts], 1).cpu().double()
        metrics[name] = values if name == sharing else values.mean(1)
    return metrics


def rows_of_stacks(population: int, most: float) -> int:
    """Return the number of rows that fits the population into as few equal stacks as will do."""
    stacks = -(-population // int(min(most, population)))
    return -(-population // stacks)
