"""The optimiser's step for each row of a stack."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor

from evo.config import Optimizer
from evo.organisms import adamw, optimizers
from evo.organisms.interface import Life
from evo.organisms.stacking.refusal import Unstackable, check_stackable, tensors_of
from evo.organisms.stacking.stack import Gradients, Stack, with_one_nan
from evo.storage import nested

_INTO_THE_BATCH = "put a trait into the batch, and a log on the organism"


class FusedAdamW:
    """The default optimiser, in one call for each row. Its state is stored as torch's AdamW's is."""

    def __init__(self, stack: Stack, lives: Mapping[int, Life], adam: Optimizer) -> None:
        self._stack, self._lives, self._adam = stack, lives, adam
        self._gradients, self._moments = (
            torch.zeros_like(stack.weights),
            stack.weights.new_zeros(2, *stack.weights.shape),
        )
        self._steps = torch.zeros(len(stack.weights), device=stack.weights.device)
        self._parts, self._used = stack.views(self._gradients), [False] * len(stack.trained)
        self._rows = {
            row: [[table[row]] for table in (stack.weights, self._gradients, *self._moments, self._steps)]
            for row in lives
        }
        self._decays = {row: adamw.decay_of(adam, life.traits) for row, life in lives.items()}
        self._before = stack.weights.clone() if any(self._decays.values()) or adam.inherit else stack.weights
        for row, life in lives.items():
            self._restore(row, life.optimizer_state)

    def step(self, step: int, gradients: Gradients) -> None:
        adam = self._adam
        for index, (part, gradient) in enumerate(zip(self._parts, gradients, strict=True)):
            if gradient is not None:
                with_one_nan(gradient, part)
                self._used[index] = True
            elif self._used[index]:
                part.zero_()
        if adam.clip_norm:
            self._gradients *= (adam.clip_norm / (self._gradients.norm(dim=1, keepdim=True) + 1e-6)).clamp(
                max=1
            )
        self._steps += 1
        for row, tensors in self._rows.items():
            adamw.update(adam, float(self._lives[row].learning_rates[step]), self._decays[row], tensors)

    def finish(self) -> None:
        """As in torch, a parameter that never had a gradient neither decays nor has a state."""
        stack = self._stack
        for now, before, is_used in zip(
            stack.views(stack.weights), stack.views(self._before), self._used, strict=True
        ):
            if not is_used:
                now.copy_(before)
        stack.finish()
        for row, life in self._lives.items():
            life.optimizer_state = self._state(row) if self._adam.inherit else {}

    def _restore(self, row: int, saved: optimizers.State) -> None:
        for name, *moments in (
            zip(self._stack.trained, *map(self._stack.views, self._moments[:, row]), strict=True)
            if saved
            else ()
        ):
            if nested.holds(saved, key := adamw.state_key(name)):
                state = nested.unpacked(key, saved)
                self._steps[row] = max(float(self._steps[row]), float(state["step"]))
                for moment, own in zip(adamw.MOMENTS, moments, strict=True):
                    own.copy_(state[moment])

    def _state(self, row: int) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        moments = map(self._stack.views, self._moments[:, row])
        for name, is_used, *own in zip(self._stack.trained, self._used, *moments, strict=True):
            if is_used:
                state = zip(("step", *adamw.MOMENTS), (self._steps[row], *own), strict=True)
                found |= nested.packed(adamw.state_key(name), {key: tensor.clone() for key, tensor in state})
        return found


class OwnOptimizers:
    """The user's optimiser for each life. Meanwhile its model's tensors are views of its row."""

    def __init__(
        self,
        stack: Stack,
        lives: Mapping[int, Life],
        adam: Optimizer,
        manage: Callable[[Life], optimizers.UniformOptimizer],
        turn: Callable[[int], AbstractContextManager[None]],
    ) -> None:
        """The user's code runs for a row within that row's `turn`."""
        self._stack, self._lives, self._adam, self._turn = stack, lives, adam, turn
        self._parameters = {row: [stack.own[row][name] for name in stack.trained] for row in lives}
        self._own_memory = [(tensor, tensor.data) for own in stack.own.values() for tensor in own.values()]
        self._views: dict[int, dict[str, Tensor]] = {row: {} for row in lives}
        self._viewed: dict[str, Tensor] = {}
        self._follow_the_stack()
        self._optimizers, hooks = {}, [_hooks(life.model) for life in lives.values()]
        for row, life in lives.items():
            with turn(row):
                self._optimizers[row] = manage(life)
                self._optimizers[row].restore(life.optimizer_state)
            self._follow_the_optimizer(row)
        stack.differences.look(_INTO_THE_BATCH)
        self._check_tensors()
        self._rates = self._rates_now()
        for (row, life), before in zip(lives.items(), hooks, strict=True):
            check_stackable([life.model])
            if tensors_of(life.model).keys() != stack.own[row].keys() or _hooks(life.model) != before:
                raise Unstackable("optimizer() adds a tensor or a hook to the model: do that in build()")

    def step(self, step: int, gradients: Gradients) -> None:
        by_row = [None if gradient is None else with_one_nan(gradient).unbind() for gradient in gradients]
        if self._rates_now() != self._rates:
            raise Unstackable(
                "a rate is set outside its optimiser's step: let optimizer() return a scheduler"
            )
        self._follow_the_stack()
        self._stack.assignments.share()
        for row, optimizer in self._optimizers.items():
            rate = float(self._lives[row].learning_rates[step])
            with self._turn(row):
                optimizer.step(rate, partial(self._give, row, by_row))
            self._follow_the_optimizer(row)
        self._rates = self._rates_now()
        if any(optimizer.runs_users_code for optimizer in self._optimizers.values()):
            self._stack.differences.look(_INTO_THE_BATCH, besides=self._stack.assignments.unshared)

    def finish(self) -> None:
        for tensor, memory in self._own_memory:
            tensor.data = memory
        self._check_tensors()
        self._stack.finish()
        for row, life in self._lives.items():
            life.warnings += self._optimizers[row].warnings()
            life.optimizer_state = self._optimizers[row].state() if self._adam.inherit else {}

    def _rates_now(self) -> list[str]:
        """As text, which can be compared even for a tensor or a NaN."""
        made = (managed.optimizer for managed in self._optimizers.values())
        return [repr(group.get("lr")) for optimizer in made for group in optimizer.param_groups]

    def _follow_the_stack(self) -> None:
        """A module may have assigned a new tensor to its buffer."""
        for name, stacked in self._stack.state.items():
            if stacked is not self._viewed.get(name):
                self._viewed[name] = stacked
                for row, views in self._views.items():
                    self._stack.own[row][name].data = views[name] = stacked.detach()[row]

    def _follow_the_optimizer(self, row: int) -> None:
        """It may have given a tensor new memory."""
        own = self._stack.own[row]
        for name, view in self._views[row].items():
            if own[name].data_ptr() != view.data_ptr():
                own[name].data = view.copy_(own[name].data)

    def _check_tensors(self) -> None:
        """For what the optimiser has done to them that the stack cannot follow."""
        stack = self._stack
        for row, model in stack.models.items():
            now = tensors_of(model)
            for name, tensor in stack.own[row].items():
                if now.get(name) is not tensor:
                    raise Unstackable(f"its optimiser replaces {name}: change that in place")
                if tensor.requires_grad and not stack.state[name].requires_grad:
                    raise Unstackable(f"its optimiser trains {name}, which build() has frozen")

    def _give(self, row: int, gradients: Sequence[Sequence[Tensor] | None]) -> None:
        for parameter, gradient in zip(self._parameters[row], gradients, strict=True):
            # A copy, as fused kernels assume their strides, and a BLAS's bits may depend on alignment.
            parameter.grad = (
                gradient[row].clone(memory_format=torch.contiguous_format)
                if gradient and parameter.requires_grad
                else None
            )
        if self._adam.clip_norm:
            torch.nn.utils.clip_grad_norm_(self._parameters[row], self._adam.clip_norm)


def _hooks(model: torch.nn.Module) -> list[int]:
    return [key for module in model.modules() for key in (*module._forward_pre_hooks, *module._forward_hooks)]
