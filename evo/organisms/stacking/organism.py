"""The base class for a model that trains in stacks."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from evo.organisms.blame import OnBehalfOf
from evo.organisms.interface import Life, Organism
from evo.organisms.seeding import seed_globals, seed_globals_with
from evo.organisms.stacking.batches import Batches, Form, moved
from evo.organisms.stacking.evaluating import quick_kernels
from evo.organisms.stacking.refusal import Unstackable, blaming_the_stack, refusing_escapes
from evo.organisms.stacking.repeating import Repeater, Trust, pays
from evo.organisms.stacking.stack import Stack
from evo.organisms.stacking.updates import FusedAdamW, OwnOptimizers
from evo.population.traits import Traits, TraitValues, founder_traits
from evo.randomness import stream


class Stacked(Organism):
    """Subclass this with `build`, `draw_batch`, `batch_loss`, and `evaluation_batches` or `evaluate`.

    Neighbouring slots then train as one model. A batch is an array or a tensor, or several in tuples, lists
    and dicts. It reaches `batch_loss` as tensors on the worker's device.
    """

    stack_size: int = 10
    """The most individuals in a stack. With 1, each trains alone and without `torch.func`."""
    stack_evaluation: bool | None = None
    """Whether a stack is evaluated as one too. By default on a GPU: on a CPU, only tiny batches gain."""
    stack_recording: bool = True
    """Whether a CPU may repeat a recording of a birth's first step, and not call `batch_loss` again."""
    quick_evaluation: bool = True
    """Whether a CPU may evaluate with quicker kernels than torch chooses, which round differently."""

    def draw_batch(self, traits: Traits, rng: np.random.Generator) -> Any:
        """One step's, with the same shapes every time. A trait that the loss needs goes into it."""
        raise NotImplementedError(f"{type(self).__name__} must define draw_batch(self, traits, rng)")

    def batch_loss(self, model: Any, batch: Any) -> Tensor:
        """It runs under `torch.func.vmap`, so it cannot branch on a tensor's values."""
        raise NotImplementedError(f"{type(self).__name__} must define batch_loss(self, model, batch)")

    def evaluation_batches(self) -> Iterable[Any]:
        """The same for all individuals. Their shapes may differ."""
        raise NotImplementedError(f"{type(self).__name__} must define evaluation_batches(self) or evaluate")

    def batch_metrics(self, model: Any, batch: Any) -> Mapping[str, Tensor]:
        """Each is one number, or one for each example. A metric is the mean of all that the batches give."""
        return {"loss": self.batch_loss(model, batch)}

    def loss(self, model: Any, traits: Traits, rng: np.random.Generator) -> Tensor:
        return self.batch_loss(model, moved(self.draw_batch(traits, rng), self.device))

    @refusing_escapes()
    def evaluate(self, model: Any, traits: Traits) -> Mapping[str, Any]:
        is_quick = self.quick_evaluation and self._evo_stack_rows and self.device.type == "cpu"
        kernels, parts = quick_kernels(model) if is_quick else nullcontext(), []
        for batch in (moved(batch, self.device) for batch in self.evaluation_batches()):
            with kernels:
                metrics = self._evo_metrics(model, batch)
            parts.append({name: own[None] for name, own in metrics.items()})
        return self._evo_averaged(parts, 0)

    @refusing_escapes()
    def train(self, lives: Sequence[Life]) -> None:
        for life in lives:
            if life.teachers and self._evo_stack_rows:
                seed_globals(stream(self.config.seed, "dropout", life.generation, life.slot), self.device)
            if life.teachers or not self._evo_stack_rows:
                with OnBehalfOf(life.slot):
                    super().train([life])
        if self._evo_stack_rows and (stacked := [life for life in lives if not life.teachers]):
            self._evo_train_stack(
                {life.slot % self._evo_stack_rows: life for life in stacked}, self._evo_stack_rows
            )

    @property
    def _evo_stack_rows(self) -> int:
        return rows_of_stacks(self.config.population.size, self.stack_size) if self.stack_size > 1 else 0

    @property
    def _evo_evaluates_stacks(self) -> bool:
        is_wanted = self.device.type != "cpu" if self.stack_evaluation is None else self.stack_evaluation
        return is_wanted and self._evo_stack_rows > 0 and type(self).evaluate is Stacked.evaluate

    def _evo_evaluate_stack(self, models: Mapping[int, Any]) -> list[Mapping[str, Any]]:
        rows, parts = self._evo_stack_rows, []
        try:
            stack = Stack({slot % rows: model for slot, model in models.items()}, rows, trains=False)
            for batch in (moved(batch, self.device) for batch in self.evaluation_batches()):
                with blaming_the_stack(partial(self._evo_evaluate_alone, stack, models, batch)):
                    parts.append(stack.call(self._evo_metrics, batch, "same"))
                self.heartbeat()
            stack.assignments.settle()
        except Unstackable as error:
            error.way = "With stack_evaluation = False each is evaluated alone"
            raise
        return [self._evo_averaged(parts, row) for row in stack.models]

    def _evo_train_stack(self, lives: Mapping[int, Life], rows: int) -> str | None:
        """`lives` are by row. Returns what kept a recording from being repeated, if one was tried."""
        if type(self).loss is not Stacked.loss:
            raise Unstackable("a stack would not call its loss(): move that into batch_loss()")
        config, first = self.config, next(iter(lives.values()))
        stack = Stack({row: life.model for row, life in lives.items()}, rows)
        batches = Batches(form, rows) if (form := self._evo_batch_form) else None
        # The global generators are seeded for each life's turn, so that none depends on who else is there.
        seeds = {row: _seed(config.seed, "draws", life.generation, life.slot) for row, life in lives.items()}
        dropout = _seed(config.seed, "stack dropout", first.generation, first.slot // rows)

        def turn(row: int) -> OnBehalfOf:
            seeds[row] += 1
            seed_globals_with(seeds[row], self.device)
            return OnBehalfOf(lives[row].slot)

        updates = (
            OwnOptimizers(stack, lives, config.optimizer, self._evo_managed, turn)
            if self._evo_has_own_optimizer
            else FusedAdamW(stack, lives, config.optimizer)
        )
        steps = len(first.learning_rates)
        records = self.stack_recording and pays(self.device, steps)
        repeater = Repeater(stack, self.batch_loss, steps, self, self._evo_trust)
        for step in range(steps):
            for row, life in lives.items():
                with turn(row):
                    drawn = self.draw_batch(life.traits, life.rng)
                    batches = batches or Batches(Form.of(drawn), rows)
                    batches.put(row, drawn)
            assert batches
            batch = batches.whole()
            seed_globals_with(dropout + step, self.device)
            with blaming_the_stack(partial(self._evo_train_alone, stack, lives, batch)):
                gradients = repeater.gradients(batch) if records else repeater.called(batch)
            updates.step(step, gradients)
            self.heartbeat()
        updates.finish()
        return repeater.obstacle if records else None

    @cached_property
    def _evo_trust(self) -> Trust:
        return Trust()

    def _evo_train_alone(self, stack: Stack, lives: Mapping[int, Life], batch: Any) -> None:
        stack.hand_back()
        for row, life in lives.items():
            with OnBehalfOf(life.slot):
                own = moved(pytree.tree_map(itemgetter(row), batch), self.device)
                self.batch_loss(life.model, own).backward()

    def _evo_evaluate_alone(self, stack: Stack, models: Mapping[int, Any], batch: Any) -> None:
        stack.assignments.settle()
        for slot, model in models.items():
            with OnBehalfOf(slot):
                self._evo_metrics(model, batch)

    @cached_property
    def _evo_batch_form(self) -> Form | None:
        """Of the first founder that can draw, so that whether a batch fits does not depend on its stack."""
        config = self.config
        for slot in range(config.population.size):
            seed_globals(stream(config.seed, "draws"), self.device)
            traits = TraitValues(founder_traits(config.traits, config.seed, slot))
            with suppress(Exception):  # That founder's own birth reports it.
                return Form.of(self.draw_batch(traits, stream(config.seed, "shapes")))
        return None

    def _evo_metrics(self, model: Any, batch: Any) -> dict[str, Tensor]:
        return {name: torch.as_tensor(own) for name, own in self.batch_metrics(model, batch).items()}

    def _evo_averaged(self, parts: Sequence[Mapping[str, Tensor]], row: int) -> dict[str, Tensor]:
        if not parts:
            raise ValueError("evaluation_batches() gave no batch")
        joined = {
            name: torch.cat([part[name][row].flatten() for part in parts]).cpu().double() for name in parts[0]
        }
        return {
            name: own if name == self.config.selection.sharing else own.mean() for name, own in joined.items()
        }


def rows_of_stacks(population: int, most: int) -> int:
    """In as few stacks as will do, all equal."""
    return math.ceil(population / math.ceil(population / most))


def _seed(seed: int, purpose: str, generation: int, slot: int) -> int:
    return int(stream(seed, purpose, generation, slot).integers(2**62))
