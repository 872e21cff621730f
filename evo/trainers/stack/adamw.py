"""The default optimiser for all rows of a stack at once. Each row's state is stored as torch's AdamW's is."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from evo.config import Config, Optimizer
from evo.storage import migrate, nested
from evo.storage.model_state import Tensors
from evo.trainers import optimizers
from evo.trainers.faults import Unstackable
from evo.trainers.optimizers import MOMENTS
from evo.trainers.stack.table import Index, Table
from evo.trainers.trainer import Life

Update = Callable[[Tensor, Sequence[bool]], None]
"""Takes a birth's next step, given the gradients [row, weight] and for each leaf whether it has any."""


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
    def __init__(self, table: Table, config: Config) -> None:
        self._table, self._config, self._settings = table, config, config.optimizer
        weights = table.weights
        self._moments = torch.zeros_like(weights), torch.zeros_like(weights)
        self._steps = weights.new_zeros(len(weights), dtype=torch.float32)
        """How many steps each row has taken."""
        self._states = {
            name: dict(zip(("step", *MOMENTS), (self._steps, *moments), strict=True))
            for name, *moments in zip(table.trained, *map(table.views, self._moments), strict=True)
        }
        """Views of those, by parameter."""
        self._packed = {
            name: one.to(weights.device).expand(len(weights), -1) if name.endswith(nested.OUTLINE) else one
            for name, one in optimizers.packed_states("AdamW", self._states).items()
        }

    def reset(self) -> None:
        for table in (*self._moments, self._steps):
            table.zero_()

    def restore(self, index: Index, saved: Tensors, *, has_rows: bool = False) -> None:
        """Give these rows one parent's state, or with `has_rows` each its own."""
        if not (saved and self._settings.inherit):
            return
        if has_rows:  # A stack has only what `state` gave.
            for name in (
                name for name in self._packed if not name.endswith(nested.OUTLINE) and name in saved
            ):
                self._packed[name][index] = saved[name]
            return
        saved = migrate.optimizer_state(saved, self._table.parameter_names, optimizers.packed_states)
        for name in (name for name in self._states if nested.holds(saved, f"AdamW/{name}")):
            state = nested.unpacked(f"AdamW/{name}", saved, lambda one: one.to(self._steps.device))
            for key in self._states[name].keys() & state.keys():
                self._states[name][key][index] = torch.as_tensor(state[key]).to(self._states[name][key].dtype)

    def state(self) -> Tensors:
        """Return what the rows' children inherit, as views [row, ...]."""
        return self._packed if self._settings.inherit else {}

    def start(self, lives: Mapping[int, Life], step: Callable[..., None]) -> Update:
        """`lives` are by row. `step` is `adamw_step`, perhaps compiled."""
        table, steps = self._table, iter(self._columns(lives))
        wants_decay = optimizers.wants_decay(next(iter(lives.values())).traits, self._config)
        # As in torch, a parameter without a gradient does not decay.
        decays = table.weights.new_zeros(table.weights.shape[1]) if wants_decay else None
        used_first: list[bool] = []

        def update(gradients: Tensor, is_used: Sequence[bool]) -> None:
            if not used_first:
                used_first.extend(is_used)
                for view, has_gradient in (
                    zip(table.views(decays), is_used, strict=True) if decays is not None else ()
                ):
                    view.fill_(has_gradient)
            for name, now, before in zip(table.trained, is_used, used_first, strict=True):
                if now != before:  # torch's AdamW would leave it alone in those steps, and count them apart.
                    raise Unstackable(f"{name} has a gradient in some steps only")
            if most := self._settings.clip_norm:  # Inductor fails to compile this along with the update.
                gradients *= (most / (gradients.norm(dim=1, keepdim=True) + 1e-6)).clamp(max=1)
            step(table.weights, gradients, *self._moments, next(steps), decays, self._settings)

        return update

    def _columns(self, lives: Mapping[int, Life]) -> Tensor:
        """Return `adamw_step`'s columns for each step, and count the steps. An empty row has the rate 0."""
        weights, settings = self._table.weights, self._settings
        count = len(next(iter(lives.values())).learning_rates)
        by_row = np.zeros((2, count, len(weights)))
        by_row[0][:, list(lives)] = np.array([life.learning_rates for life in lives.values()]).T
        by_row[1][:, list(lives)] = [
            optimizers.weight_decay(life.traits, settings) for life in lives.values()
        ]
        rates, decays = torch.from_numpy(by_row).to(weights.device)
        steps = self._steps + torch.arange(1, count + 1, dtype=torch.float64, device=weights.device)[:, None]
        self._steps += count
        correction = (1 - settings.betas[1] ** steps).sqrt()
        step_sizes = rates * correction / (1 - settings.betas[0] ** steps)
        columns = torch.stack([step_sizes, settings.eps * correction, rates * decays], 1)
        return columns[..., None].to(torch.promote_types(weights.dtype, torch.float32))
