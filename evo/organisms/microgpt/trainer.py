"""microgpt's trainers: one for the C kernel and for lone models in torch, and one for stacks in torch."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from evo.organisms import distillation
from evo.organisms.microgpt import samples
from evo.organisms.microgpt.kernel import Sequences, batches, by_parameter, in_rows
from evo.organisms.microgpt.model import PADDING, MicroGPT
from evo.organisms.microgpt.native import NativeKernel
from evo.organisms.microgpt.torch_kernel import as_tokens, by_length
from evo.storage.weights import Checkpoint
from evo.trainers import optimizers
from evo.trainers.models import Models
from evo.trainers.optimizers import MOMENTS
from evo.trainers.process import seed_globals_with
from evo.trainers.stack.passes import Rows
from evo.trainers.stack.trainer import StackTrainer
from evo.trainers.trainer import Life, Trainer

if TYPE_CHECKING:
    from evo.organisms.microgpt.organism import MicroGPTOrganism

_GROUP = 20
"""The C kernel shares this many lives out among the cores."""
_STACKED_SEQUENCES = 256
"""In a batch of a stack's evaluation."""


class MicroGPTTrainer(Trainer):
    organism: "MicroGPTOrganism"
    cannot_compile = "microgpt has a kernel of its own"

    def __init__(self, organism: "MicroGPTOrganism", models: Models) -> None:
        is_native = organism.settings.kernel == "native" and organism.device.type == "cpu"
        super().__init__(organism, models, _GROUP if is_native else 1)

    def train(self, lives: Sequence[Life]) -> None:
        organism, kernel = self.organism, self.organism.kernel
        for life in lives:
            life.optimizer_state = in_rows(life.optimizer_state, life.model)
        in_c = [life for life in lives if isinstance(kernel, NativeKernel) and not life.teachers]
        for life in (life for life in lives if life.teachers or not in_c):
            self._train_in_torch(life)
        if isinstance(kernel, NativeKernel):
            kernel.train(in_c, organism.config.optimizer, partial(draw, organism))
        for life in in_c if self.models.is_shaped else ():  # So that it can be fitted to another shape.
            life.optimizer_state = by_parameter(life.optimizer_state, life.model)

    def _train_in_torch(self, life: Life) -> None:
        organism, config = self.organism, self.organism.config
        drawn = batches(life, partial(draw, organism))
        sequences = (one for some, _ in drawn for one in as_tokens(some, organism.device))

        def loss() -> Tensor:
            sequence = next(sequences)
            if not life.teachers:
                return organism.batch_loss(life.model, sequence)
            given, targets = sequence[None, :-1], sequence[1:]
            taught = (teacher(given)[0] for teacher in life.teachers)
            losses = distillation.token_losses(
                life.model(given)[0], targets, taught, config.reproduction.imitation
            )
            return losses.sum().div((targets != PADDING).sum())

        life.optimizer_state = by_parameter(life.optimizer_state, life.model)
        optimizer = optimizers.DefaultAdamW(life.model, life.traits, config)
        optimizers.train(life, loss, optimizer, config, organism.heartbeat)


class MicroGPTStacks(StackTrainer):
    """It draws many sequences at once, as the C kernel does, and takes the losses of all rows together."""

    def __init__(self, organism: "MicroGPTOrganism", models: Models, rows: int) -> None:
        trainee: Any = organism  # The methods below stand in for the members that it lacks.
        needs_modules = organism.settings.experts or organism.config.evaluation.samples
        super().__init__(
            trainee, models, rows, evaluates_stacks=organism.device.type != "cpu" and not needs_modules
        )
        self._microgpt = organism

    @cached_property
    def alone(self) -> Trainer:
        return MicroGPTTrainer(self._microgpt, self.models)

    def load(self, lives: Sequence[Life], checkpoints: Iterable[Checkpoint]) -> None:
        """The parents may have had the C kernel."""

        def converted(checkpoint: Checkpoint) -> Checkpoint:
            if MOMENTS[0] not in checkpoint.optimizer:
                return checkpoint
            return replace(checkpoint, optimizer=by_parameter(checkpoint.optimizer, self.models.blank()))  # type: ignore[arg-type]

        super().load(lives, map(converted, checkpoints))

    def evaluate(self, lives: Sequence[Life], seed: int) -> Iterator[Mapping[str, Any]]:
        if not self.evaluates_stacks:
            yield from super().evaluate(lives, seed)
            return
        by_row, device = self._by_row(lives), self.organism.device
        score = partial(self._on_all_rows, MicroGPT.token_losses, self._prepared(by_row).eval(), lives=by_row)
        all_rows: list[np.ndarray] = []

        def losses(row: int, sequences: Sequences) -> np.ndarray:
            """A task asks once, and from one seed it asks the same of all."""
            if not all_rows:
                all_rows.extend(by_length(score, sequences, _STACKED_SEQUENCES, device))
            return all_rows[row].astype(np.float64)

        for row in by_row:
            seed_globals_with(seed, device)
            yield self._microgpt.loss_metrics(partial(losses, row))

    def _batches(self, lives: Rows) -> Iterator[Tensor]:
        for drawn in zip(
            *(batches(life, partial(draw, self._microgpt)) for life in lives.values()), strict=True
        ):
            first = drawn[0][0]
            sequences = np.repeat(first[:, None], self.rows, 1)
            sequences[:, list(lives)] = np.stack([own for own, _ in drawn], 1)
            yield from as_tokens(sequences, self.organism.device)


def draw(organism: "MicroGPTOrganism", life: Life, count: int) -> Sequences:
    sequences = organism.task.draw(life.traits, life.rng, count)
    if life.speaker is not None:
        heard = life.rng.random(count) < organism.config.development.sampled_share
        sequences[heard] = samples.sampled(organism.kernel, life.speaker, int(heard.sum()), life.rng)
    return sequences
