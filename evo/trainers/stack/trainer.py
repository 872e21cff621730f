"""The trainer for an `evo.Stacked` with the default optimiser. An individual is only a row of its table.

Inheritance is an index into the parents' rows, and noise, clipping and AdamW are operations on the whole
table. A row gets a module only while the user's code needs one.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor, nn

from evo.storage import stacks
from evo.storage.hashes import Shared
from evo.storage.stacks import Stack
from evo.storage.weights import Checkpoint, raw_bytes
from evo.trainers import models
from evo.trainers.faults import OnBehalfOf
from evo.trainers.stack.adamw import TableAdamW, adamw_step
from evo.trainers.stack.operations import unfused
from evo.trainers.stack.passes import Rows, StackPasses
from evo.trainers.stack.table import Index, tensors_of
from evo.trainers.trainer import Life


class StackTrainer(StackPasses):
    """Its lives have no `model`, and their `optimizer_state` is empty."""

    @cached_property
    def _adamw(self) -> TableAdamW:
        return TableAdamW(self.table, self.organism.config)

    @cached_property
    def _shared(self) -> dict[int, Shared | None]:
        """By row: the tensors that it has had from a shared file."""
        return {}

    @cached_property
    def _fitting(self) -> set[str]:
        """The layouts of stacks that are known to fit the model."""
        return set()

    def build(self, life: Life, position: int, rng: np.random.Generator, *, share: bool = True) -> None:
        model = self.models.new(life.traits, rng, 0, share=share, is_alone=False)
        self._check_resident(model)
        row = life.slot % self.rows
        if position == 0:
            self._adamw.reset()
        # The first is also put into the rows that will stay empty.
        self.table.put(row if position else slice(None), tensors_of(model))
        self._shared[row] = self.models.shared_at(0)

    def load(self, lives: Sequence[Life], checkpoints: Iterable[Checkpoint]) -> None:
        rows, checkpoints, table = list(self._by_row(lives)), list(checkpoints), self.table
        self._adamw.reset()
        self.models.rebuild_if_changed(lives[0].traits, self._build_stream(lives[0]))
        self._shared.update(
            {row: checkpoint.shared for row, checkpoint in zip(rows, checkpoints, strict=True)}
        )
        table.reset_unsaved()
        for indices, stack in stacks.gathered(checkpoints):
            if stack.layout.text not in self._fitting:
                self._module_of(lives[indices[0]], stack.member(0))
                self._fitting.add(stack.layout.text)
            self._put_stack(table.index([rows[index] for index in indices]), stack)

        others = defaultdict(list)
        for index, checkpoint in enumerate(checkpoints):
            if not stacks.layout_of(checkpoint):
                others[id(checkpoint)].append(index)
        for indices in others.values():
            checkpoint, heirs = checkpoints[indices[0]], table.index([rows[index] for index in indices])
            table.put(heirs, tensors_of(self._module_of(lives[indices[0]], checkpoint)))
            self._adamw.restore(heirs, checkpoint.optimizer)
        table.fill_other_rows(rows)

    @contextmanager
    def module(self, life: Life) -> Iterator[nn.Module]:
        row, model = life.slot % self.rows, self._prepared({life.slot % self.rows: life})
        yield model
        self.table.put(row, tensors_of(model))

    @torch.no_grad()
    def add_noise(self, lives: Sequence[Life], sigma: float) -> None:
        weights = self.table.weights
        generator = torch.Generator(weights.device).manual_seed(self._seed("stack noise", lives[0]))
        noise = torch.randn(weights.shape, generator=generator, device=weights.device, dtype=torch.float32)
        index = self.table.index(list(self._by_row(lives)))
        weights[index] = weights[index].add_(noise[index], alpha=sigma)

    def have_nan_weights(self, lives: Sequence[Life]) -> list[bool]:
        statistics = (
            one for name, one in self.table.untrained_tensors().items() if models.is_statistic(name)
        )
        has_nan = sum(one.isnan().reshape(self.rows, -1).any(1) for one in (self.table.weights, *statistics))
        by_row = torch.as_tensor(has_nan).bool().tolist()
        return [by_row[row] for row in self._by_row(lives)]

    def states(self, lives: Sequence[Life], scores: Sequence[np.ndarray | None]) -> list[Checkpoint]:
        rows, table = list(self._by_row(lives)), self.table
        tensors, optimizer = table.saved_tensors(), self._adamw.state()
        alike = defaultdict(list)
        for index, (shared, own) in enumerate(zip(self._still_shared(rows), scores, strict=True)):
            alike[id(shared), None if own is None else len(own)].append((index, shared))
        checkpoints: dict[int, Checkpoint] = {}
        for members in alike.values():
            indices, shared = [index for index, _ in members], members[0][1]
            weights = {name: one for name, one in tensors.items() if not (shared and name in shared.digests)}
            by_case = None if scores[indices[0]] is None else np.array([scores[index] for index in indices])
            tables = Checkpoint(weights, optimizer, self.models.frozen.intersection(weights), shared, by_case)
            stack = Stack.of(
                tables, table.index([rows[i] for i in indices]), len(indices), self.organism.device
            )
            checkpoints |= {index: stack.member(row) for row, index in enumerate(indices)}
        return [checkpoints[index] for index in range(len(rows))]

    def _compile(self) -> None:
        super()._compile()
        self._compiled_adamw = self._compiler.compiled(adamw_step, replay=False, whole=True)

    def _prepared(self, lives: Rows) -> nn.Module:
        model = self.models.blank(position="row" if len(lives) == 1 else "stack")
        self.table.copy_to({next(iter(lives)): model})
        return model

    def _train_rows(self, lives: Rows) -> None:
        model, step = self._prepared(lives), self._compiled_adamw if self._is_compiled else adamw_step
        with self._refusing_changes([model]), unfused(model):
            update = self._adamw.start(lives, step)
            for gradients in self._gradients(model, lives):
                update(gradients, self._is_used)

    def _module_of(self, life: Life, checkpoint: Checkpoint) -> nn.Module:
        """Raises ValueError if the checkpoint does not fit the model."""
        with OnBehalfOf(life.slot):
            return self.models.loaded(checkpoint, life.traits, self._build_stream(life), 0, is_alone=False)

    def _put_stack(self, index: Index, stack: Stack) -> None:
        stack, layout = stack.map(lambda rows: rows.to(self.organism.device)), stack.layout
        common = self.models.shared_tensors(layout.shared) if layout.shared else {}
        self.table.put_saved(index, {**common, **stack.tables(layout.weights)})
        self._adamw.restore(index, stack.tables(layout.optimizer), has_rows=True)

    def _still_shared(self, rows: list[int]) -> list[Shared | None]:
        """Return for each row those of its shared tensors that are still as the shared file has them."""
        tensors, by_file = self.table.saved_tensors(), defaultdict(list)
        for row in rows:
            if shared := self._shared[row]:
                by_file[shared.sha256, *shared.digests].append(row)
        still: dict[int, Shared | None] = {}
        for members in by_file.values():
            shared = self._shared[members[0]]
            assert shared is not None
            common = self.models.shared_tensors(shared)
            is_equal = {
                name: _equal_rows(tensors[name], common[name]) for name in self.models.frozen & common.keys()
            }
            only = cache(shared.only)  # Rows that are alike get one object.
            still |= {row: only(tuple(name for name in is_equal if is_equal[name][row])) for row in members}
        return [still.get(row) for row in rows]


def _equal_rows(table: Tensor, tensor: Tensor) -> list[bool]:
    """Return for each row whether it has the tensor's very bits."""
    return (raw_bytes(table).view(len(table), -1) == raw_bytes(tensor.contiguous())).all(1).tolist()
