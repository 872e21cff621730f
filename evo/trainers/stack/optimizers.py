"""The optimiser's step for all rows of a stack: the default AdamW on the whole table, or the user's own."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from evo.config import Config, Optimizer
from evo.randomness import stream
from evo.trainers import optimizers
from evo.trainers.faults import OnBehalfOf, Unstackable
from evo.trainers.optimizers import MOMENTS, MakeOptimizer, UserOptimizer
from evo.trainers.process import seed_from, seed_globals_with
from evo.trainers.stack.table import Table, check_stackable, tensors_of
from evo.trainers.trainer import Life


def adamw_step(
    weights: Tensor,  # [row, weight]
    gradients: Tensor,  # [row, weight]
    first: Tensor,  # [row, weight]
    second: Tensor,  # [row, weight]
    columns: Tensor,  # [3, row, 1]: the step size, epsilon and the decay, with Adam's bias corrections
    decays: Tensor | None,  # [weight]: 1 for a weight that decays
    settings: Optimizer,
) -> None:
    """Update all rows in place. The number of operations does not depend on the number of rows."""
    (beta1, beta2), (step_size, eps, decay) = settings.betas, columns
    if decays is not None:
        weights.addcmul_(weights * decays, decay, value=-1)
    first.lerp_(gradients, 1 - beta1)
    second.mul_(beta2).addcmul_(gradients, gradients, value=1 - beta2)
    weights.addcmul_(first / second.to(eps.dtype).sqrt().add_(eps), step_size, value=-1)


class TableAdamW:
    """The default optimiser for one group's births. Each row's state is stored as torch's AdamW's is."""

    def __init__(
        self, table: Table, lives: Mapping[int, Life], config: Config, step: Callable[..., None] = adamw_step
    ) -> None:
        """`lives` are by row. `step` may be `adamw_step`, compiled."""
        self._table, self._lives, self._settings, self._step = table, lives, config.optimizer, step
        weights = table.weights
        self._moments = torch.zeros_like(weights), torch.zeros_like(weights)
        self._used: set[int] = set()
        """The indices of the leaves that have a gradient. As in torch, no other decays or has a state."""
        self._is_used = weights.new_zeros(weights.shape[1])
        self._decays = any(optimizers.wants_decay(life.traits, config) for life in lives.values())
        self._steps = weights.new_zeros(len(weights), dtype=torch.float32)
        """How many steps each row had taken before this birth."""
        for row, life in lives.items():
            if life.optimizer_state:
                self._restore(row, life)
        self._columns = self._all_columns()

    def step(self, step: int, gradients: Tensor, is_used: Sequence[bool]) -> None:
        """`gradients` are [row, weight], and `is_used` says for each leaf whether it has any."""
        used = {index for index, has_gradient in enumerate(is_used) if has_gradient}
        if step == 0:
            self._used = used
            for index in used:
                self._table.views(self._is_used)[index].fill_(1)
        elif used != self._used:  # torch's AdamW would leave it alone in those steps, and count them apart.
            name = self._table.trained[min(used ^ self._used)]
            raise Unstackable(f"{name} has a gradient in some steps only")
        if self._settings.clip_norm:
            gradients *= (self._settings.clip_norm / (gradients.norm(dim=1, keepdim=True) + 1e-6)).clamp(
                max=1
            )
        decays = self._is_used if self._decays else None
        self._step(
            self._table.weights, gradients, *self._moments, self._columns[step], decays, self._settings
        )

    def finish(self) -> None:
        """Leave each life its optimiser's state."""
        steps, names = self._steps + len(self._columns), self._table.trained
        for row, life in self._lives.items() if self._settings.inherit else ():
            first, second = (self._table.views(moment[row]) for moment in self._moments)
            states = {
                names[index]: {"step": steps[row], "exp_avg": first[index], "exp_avg_sq": second[index]}
                for index in sorted(self._used)
            }
            life.optimizer_state = optimizers.packed_states("AdamW", states)

    def _restore(self, row: int, life: Life) -> None:
        states = optimizers.saved_states(life.optimizer_state, "AdamW", dict(life.model.named_parameters()))
        for moment, table in zip(MOMENTS, self._moments, strict=True):
            for name, view in zip(self._table.trained, self._table.views(table[row]), strict=True):
                if name in states:
                    view.copy_(states[name][moment])
        if states:
            self._steps[row].copy_(next(iter(states.values()))["step"])

    def _all_columns(self) -> Tensor:
        """Return `adamw_step`'s columns for each step. An empty row has the learning rate 0."""
        weights, settings = self._table.weights, self._settings
        count = len(next(iter(self._lives.values())).learning_rates)
        by_row = np.zeros((2, count, len(weights)))
        for row, life in self._lives.items():
            by_row[0, :, row], by_row[1, :, row] = (
                life.learning_rates,
                optimizers.weight_decay(life.traits, settings),
            )
        rates, decays = torch.from_numpy(by_row).to(weights.device)
        steps = self._steps + torch.arange(1, count + 1, dtype=torch.float64, device=weights.device)[:, None]
        correction = (1 - settings.betas[1] ** steps).sqrt()
        step_sizes = rates * correction / (1 - settings.betas[0] ** steps)
        columns = torch.stack([step_sizes, settings.eps * correction, rates * decays], 1)
        return columns[..., None].to(torch.promote_types(weights.dtype, torch.float32))


class UserOptimizers:
    """The user's optimiser for each life of a group. Meanwhile its model's tensors are views of its row."""

    def __init__(self, table: Table, lives: Mapping[int, Life], config: Config, make: MakeOptimizer) -> None:
        self._table, self._lives, self._settings = table, lives, config.optimizer
        self._tensors = {row: tensors_of(life.model) for row, life in lives.items()}
        self._own_memory = [
            (tensor, tensor.data) for own in self._tensors.values() for tensor in own.values()
        ]
        stacked = table.tensors()
        self._views = {row: {name: stacked[name].detach()[row] for name in stacked} for row in lives}
        self._seeds = {
            row: seed_from(stream(config.seed, "optimizer", life.generation, life.slot)) // 2
            for row, life in lives.items()
        }
        self._optimizers: dict[int, UserOptimizer] = {}
        for row, life in lives.items():
            for name, view in self._views[row].items():
                self._tensors[row][name].data = view
            with self._turn(row):
                self._optimizers[row] = UserOptimizer(make, life.model, life.traits, config, life.stage)
                self._optimizers[row].start(life)
            self._follow(row)
            check_stackable(life.model)
        self._rates = self._current_rates()

    def step(self, step: int, gradients: Tensor, is_used: Sequence[bool]) -> None:
        if self._current_rates() != self._rates:
            raise Unstackable("a learning rate is set outside the optimiser's step: return a scheduler")
        for row, optimizer in self._optimizers.items():
            parameters = [self._tensors[row][name] for name in self._table.trained]
            for parameter, gradient, used in zip(
                parameters, self._table.views(gradients[row]), is_used, strict=True
            ):
                # It is a copy, as the bits of a BLAS may depend on alignment.
                parameter.grad = gradient.clone() if used and parameter.requires_grad else None
            if self._settings.clip_norm:
                torch.nn.utils.clip_grad_norm_(parameters, self._settings.clip_norm)
            with self._turn(row):
                optimizer.step(float(self._lives[row].learning_rates[step]))
            self._follow(row)
        self._rates = self._current_rates()

    def finish(self) -> None:
        """Give each model its own memory back, and leave each life its optimiser's state."""
        for tensor, memory in self._own_memory:
            tensor.data = memory
        for row, life in self._lives.items():
            now = tensors_of(life.model)
            for name, tensor in self._tensors[row].items():
                if now.get(name) is not tensor:
                    raise Unstackable(f"its optimiser replaces {name}: change that in place")
                if tensor.requires_grad and name in self._table.untrained:
                    raise Unstackable(f"its optimiser trains {name}, which build() has frozen")
            self._optimizers[row].finish(life)

    def _turn(self, row: int) -> OnBehalfOf:
        """Seed the global generators for one row's code, so that it does not depend on who else is there."""
        self._seeds[row] += 1
        seed_globals_with(self._seeds[row], self._table.weights.device)
        return OnBehalfOf(self._lives[row].slot)

    def _follow(self, row: int) -> None:
        """The optimiser may have given a tensor new memory, as `p.data = p.data - update` does."""
        for name, view in self._views[row].items():
            tensor = self._tensors[row][name]
            if tensor.data_ptr() != view.data_ptr():
                tensor.data = view.copy_(tensor.data)

    def _current_rates(self) -> list[str]:
        """Return the learning rates as text, which can be compared even for a tensor or a NaN."""
        groups = (group for own in self._optimizers.values() for group in own.optimizer.param_groups)
        return [repr(group.get("lr")) for group in groups]
