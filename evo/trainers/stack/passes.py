"""The passes through a stack, which its two trainers share. Each run of neighbouring slots is one table.

All rows run the code of one model. That is right only if the loss is a pure function of its model's tensors
and its batch, which purity.py tries before a stack is chosen.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from itertools import groupby
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from evo.population.traits import Traits
from evo.randomness import seed_of, stream
from evo.storage.curves import LOSS
from evo.trainers import trials
from evo.trainers.compiler import Compiler
from evo.trainers.curves import RowCurves
from evo.trainers.faults import OnBehalfOf, Unstackable, is_fault_of_the_device, is_out_of_memory
from evo.trainers.life import for_all_rows, under_way
from evo.trainers.models import Models, trained_weights
from evo.trainers.process import seed_globals, seed_globals_with
from evo.trainers.snapshots import Snapshot, is_same, model_snapshot, snapshot
from evo.trainers.stack import sizes
from evo.trainers.stack.batches import Batches, Form, moved, row_of
from evo.trainers.stack.operations import replace_in_graph, replacing_operations, unfused
from evo.trainers.stack.table import Call, Table
from evo.trainers.trainer import Life, Trainee, Trainer

Rows = Mapping[int, Life]
"""A group's lives by their rows."""


class StackTrainee(Trainee, Protocol):
    """The members of `evo.Stacked` that a stack uses."""

    def draw_batch(self, traits: Traits, rng: np.random.Generator) -> Any: ...

    def batch_loss(self, model: Any, batch: Any) -> Tensor: ...

    def optimizer(self, model: Any, traits: Traits) -> Any: ...

    def evaluation_batches(self) -> Iterable[Any]: ...

    def batch_metrics(self, model: Any, batch: Any) -> Mapping[str, Tensor]: ...


class StackPasses(Trainer):
    """A subclass says how the table is filled, and steps the optimiser."""

    organism: StackTrainee
    gives_host_state = False

    def __init__(
        self, organism: StackTrainee, models: Models, rows: int, *, evaluates_stacks: bool = False
    ) -> None:
        super().__init__(organism, models, rows)
        self.rows, self.evaluates_stacks = rows, evaluates_stacks
        self._compiler = Compiler(organism.device)
        self._is_compiled = False
        self._is_used: list[bool] = []
        """For each leaf of the table: whether the loss depends on it."""

    @cached_property
    def alone(self) -> Trainer:
        return Trainer(self.organism, self.models)

    @cached_property
    def table(self) -> Table:
        return Table(self.models.blank(), self.rows, self.organism.device)

    def size_on_a_cpu(self) -> int:
        weights = sum(map(torch.numel, trained_weights(self.models.blank())))
        return sizes.size_on_a_cpu(self.organism.config.population.size, weights)

    def groups(self, slots: Sequence[int]) -> list[Sequence[int]]:
        return [list(group) for _, group in groupby(sorted(slots), lambda slot: slot // self.rows)]

    def set_compiled(self, is_compiled: bool) -> None:
        if is_compiled and not self._compiler.is_warm:
            self._is_compiled, traits = False, trials.first_sound_traits(self)
            self.train([trials.sample_life(self, traits, steps=1)])  # This shows which leaves are used.
            self._compile()
            self._is_compiled = True
            with self._compiler.warming_up():
                self.train([trials.sample_life(self, traits, trials.WARM_UP_STEPS)])
        self._is_compiled = is_compiled

    def train(self, lives: Sequence[Life]) -> None:
        with self._compiler.training() if self._is_compiled else nullcontext():
            self._train_rows(self._by_row(lives))

    def evaluate(self, lives: Sequence[Life], seed: int) -> Iterator[Mapping[str, Any]]:
        if not self.evaluates_stacks:
            yield from super().evaluate(lives, seed)
            return
        by_row, organism = self._by_row(lives), self.organism
        model = self._prepared(by_row).eval()
        seed_globals_with(seed, organism.device)
        try:
            with self._refusing_changes([model]):
                parts = [
                    self._on_all_rows(self._metrics, model, moved(batch, organism.device), by_row)
                    for batch in organism.evaluation_batches()
                ]
        except Unstackable as error:
            error.remedy = "With stack_evaluation = False each is evaluated alone"
            raise
        metrics = averaged(parts, organism.config.selection.sharing)
        yield from ({name: values[row] for name, values in metrics.items()} for row in by_row)

    def _compile(self) -> None:
        self._compiled_gradients = self._compiler.compiled(
            Table.gradients, replay=True, whole=True, rewrite=replace_in_graph
        )

    def _prepared(self, lives: Rows) -> nn.Module:
        """Bring the table up to date, and return a model like the first life's, whose code all rows run."""
        raise NotImplementedError

    def _train_rows(self, lives: Rows) -> None:
        raise NotImplementedError

    def _by_row(self, lives: Sequence[Life]) -> dict[int, Life]:
        return {life.slot % self.rows: life for life in lives}

    def _seed(self, purpose: str, life: Life) -> int:
        """Return a seed that is the same for all lives of a stack."""
        return seed_of(self.organism.config.seed, purpose, life.generation, life.slot // self.rows)

    def _on_all_rows(
        self, function: Callable[[Any, Any], Any], model: nn.Module, batch: Any, lives: Rows
    ) -> Any:
        """Return the function of each row's model and one batch, as [row, ...]."""
        with (
            self._blaming(lives, lambda own, _: function(own, batch)),
            for_all_rows(),
            unfused(model),
            replacing_operations(),
        ):
            result, assigned = self.table.call_rows(
                Call(function, model), self.table.tensors(), batch, "same"
            )
        if assigned:
            raise Unstackable(f"evaluation assigns to {min(assigned)}")
        self.organism.heartbeat()
        return result

    def _gradients(self, model: nn.Module, lives: Rows) -> Iterator[Tensor]:
        """Yield each step's gradients as [row, weight]. The caller updates the table in between."""
        organism, table = self.organism, self.table
        call, dropout = (
            Call(organism.batch_loss, model),
            self._seed("stack dropout", next(iter(lives.values()))),
        )

        curves = RowCurves(next(iter(lives.values())).curves.most)

        def alone(batch: Any, own: nn.Module, row: int) -> None:
            organism.batch_loss(own, row_of(batch, row)).backward()

        for step, batch in enumerate(self._batches(lives)):
            seed_globals_with(dropout // 2 + step, organism.device)
            with self._blaming(lives, partial(alone, batch)), for_all_rows():
                if self._is_compiled:
                    self._compiler.begin_step()
                    gradients, _, assigned, losses = self._compiled_gradients(table, call, batch)
                else:
                    gradients, self._is_used, assigned, losses = table.gradients(call, batch)
            table.assign(assigned)
            curves.add(losses)
            yield gradients
            organism.heartbeat()
        for row, points in enumerate(curves.points()):
            if row in lives:
                lives[row].curves.put(LOSS, points)

    def _batches(self, lives: Rows) -> Iterator[Any]:
        """Yield each step's batch for all rows. Each row draws for many steps in one turn."""
        organism, form = self.organism, self._form
        steps, at_once = len(next(iter(lives.values())).learning_rates), form.steps_at_once(self.rows)
        for start in range(0, steps, at_once):
            count = min(at_once, steps - start)
            batches = Batches(form, count, self.rows, organism.device)
            for row, life in lives.items():
                seed = seed_of(organism.config.seed, f"draws {start}", life.generation, life.slot)
                seed_globals_with(seed, organism.device)
                with OnBehalfOf(life.slot):
                    for step in range(count):
                        life.steps_taken = start + step
                        batch = organism.draw_batch(life.traits, life.rng)
                        try:
                            batches.put(step, row, batch)
                        except Unstackable:  # If the loss cannot take it either, the error is this life's.
                            with self.module(life) as model:
                                organism.batch_loss(model, moved(batch, organism.device))
                            raise
                life.steps_taken = start + count
                organism.heartbeat()
            yield from batches.by_step(lives)

    def _metrics(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        return {
            name: torch.as_tensor(value) for name, value in self.organism.batch_metrics(model, batch).items()
        }

    @cached_property
    def _form(self) -> Form:
        """It is that of the first founder that can draw, so that no batch's fit depends on its group."""
        config, error = self.organism.config, None
        for traits in trials.founders_traits(config):
            seed_globals(stream(config.seed, "draws"), self.organism.device)
            try:
                with under_way([]):  # This batch is nobody's.
                    return Form(self.organism.draw_batch(traits, stream(config.seed, "shapes")))
            except Exception as raised:  # That founder's own birth reports it.
                error = raised
        raise Unstackable("none of the first founders can draw a batch") from error

    @contextmanager
    def _refusing_changes(self, models: Sequence[nn.Module]) -> Iterator[None]:
        """Raise Unstackable if the block leaves state outside the table, which all rows would share."""
        organism = self.organism
        attributes = snapshot(organism, depth=2)
        befores = [model_snapshot(model, organism) for model in models]
        yield
        check_unchanged(organism, attributes)
        for model, before in zip(models, befores, strict=True):
            now = model_snapshot(model, organism)
            for name in (name for name in before | now if before.get(name) != now.get(name)):
                raise Unstackable(f"it changes the model's attribute {name}")

    @contextmanager
    def _blaming(self, lives: Rows, alone: Callable[[nn.Module, int], object]) -> Iterator[None]:
        """Turn an error in the block into Unstackable, unless a life's model meets one by itself too."""
        try:
            yield
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            if is_out_of_memory(error) or is_fault_of_the_device(error) or self._compiler.is_warming_up:
                raise
            for row, life in lives.items():
                with OnBehalfOf(life.slot), self.module(life) as model:
                    alone(model if torch.is_grad_enabled() else model.eval(), row)
            said = " ".join(str(error).removeprefix("vmap: ").split()).partition(". ")[0].rstrip(".")
            raise Unstackable(f"torch says: {said}").with_traceback(error.__traceback__) from error

    def _check_resident(self, model: nn.Module) -> None:
        if not self.models.is_resident(model):
            raise Unstackable("build() gives models that differ in more than their parameters and buffers")


def check_unchanged(organism: object, attributes: Snapshot) -> None:
    if not is_same(attributes, snapshot(organism, depth=2)):
        raise Unstackable("it changes an attribute of the organism: put what the loss needs into the batch")


def averaged(parts: Sequence[Mapping[str, Tensor]], sharing: str | None) -> dict[str, np.ndarray]:
    """Return each metric's mean by row, from its values [row, ...] in each batch, in one copy to the host.

    The metric that `sharing` names keeps all its values, as [row, case].
    """
    if not parts:
        raise ValueError("evaluation_batches() gave no batch")
    columns = {}
    for name in parts[0]:
        values = torch.cat([part[name].reshape(len(part[name]), -1) for part in parts], 1).double()
        columns[name] = values if name == sharing else values.mean(1, keepdim=True)
    if not columns:
        return {}
    # A constant that `batch_metrics` gives is on the host.
    device = next((values.device for values in columns.values() if not values.is_cpu), "cpu")
    table = torch.cat([values.to(device) for values in columns.values()], 1).detach().cpu().numpy()
    split = np.split(table, np.cumsum([values.shape[1] for values in columns.values()])[:-1], 1)
    return {name: own if name == sharing else own[:, 0] for name, own in zip(columns, split, strict=True)}
