"""The trainer seam, and its plainest case.

A trainer decides which births go together, and how their models are loaded, trained, evaluated and taken
back. A worker keeps one from birth to birth, with its models, compiled graphs and buffers. The cases are:

- `Trainer`, here: the organism's own `train`, on one life or several.
- `ModuleTrainer` in module.py: the same, with the model compiled if the run says so.
- `StackTrainer` in stack/trainer.py: many small models as the rows of one table, without modules.
- `OwnOptimizerTrainer` in stack/own_optimizer.py: the same passes, for modules with the user's optimiser.
- `MicroGPTTrainer` in organisms/microgpt/trainer.py: the built-in model's C kernel.
- `AdapterTrainer` in organisms/huggingface/trainer.py: several adapters in one pass through their base.
- `LoopTrainer` in organisms/loops/organism.py: a user's own loop, whose state is a folder.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch

from evo.config import Config
from evo.errors import RunFailed
from evo.population.traits import Traits
from evo.randomness import stream
from evo.storage import model_state, nested
from evo.storage.model_state import Tensors
from evo.storage.weights import Checkpoint
from evo.trainers import handed_on, shapes
from evo.trainers.averaging import LAST, RunningMean, averaged_tensors, last_weights
from evo.trainers.faults import OnBehalfOf
from evo.trainers.life import Life
from evo.trainers.models import Models, add_noise, has_nan_weights, trained_weights
from evo.trainers.process import seed_from, seed_globals, seed_globals_with

__all__ = ["Life", "NotCompilable", "Trainee", "Trainer", "noise_seed"]

_NESTED_STATE = "train"
"""The name in a checkpoint of an optimiser's state that is more than tensors by name."""
_SCHEDULER_STEPS = "scheduler"


class Trainee(Protocol):
    """The members of `evo.Organism` that trainers use."""

    config: Config
    device: torch.device
    heartbeat: Callable[[], None]

    def train(self, lives: Sequence[Life]) -> None: ...

    def evaluate(self, model: Any, traits: Traits) -> Mapping[str, Any]: ...


class NotCompilable(Exception):
    """The message says why, as a clause that follows "as"."""


class Trainer:
    rows = 0
    """If above 0, each run of this many slots is one group, which costs the same however few are in it."""
    cannot_compile: str | None = None
    """Why this trainer is never compiled, as a clause that follows "as"."""
    lends_its_memory = True
    """Whether the tensors that `states` gives are used again by the next group, and so have to be copied."""
    gives_host_state = True
    """Whether a life gets its own copy of the optimiser's state on the CPU, as a user's `train` expects."""

    def __init__(self, organism: Trainee, models: Models, size: int = 1) -> None:
        self.organism, self.models = organism, models
        self.size = size
        """The most lives in a group."""

    @property
    def alone(self) -> "Trainer":
        """The trainer for a birth that cannot be in a group: it distils, or makes no individual."""
        return self

    def size_on_a_cpu(self) -> int:
        """Return the most rows that a stack has by default. A GPU takes as many as fit."""
        return self.size

    def groups(self, slots: Sequence[int]) -> list[Sequence[int]]:
        """Split slots into the groups that train together: as few as possible, of even size."""
        count = -(-len(slots) // self.size)
        return [slots[len(slots) * n // count : len(slots) * (n + 1) // count] for n in range(count)]

    def build(self, life: Life, position: int, rng: np.random.Generator, *, share: bool = True) -> None:
        """Give the life a newly initialised model. `position` is its index in its group."""
        life.model = self.models.new(life.traits, rng, position, share=share, is_alone=self.size == 1)

    def load(self, lives: Sequence[Life], checkpoints: Iterable[Checkpoint]) -> None:
        """Give each life of a group a checkpoint's state."""
        for position, (life, checkpoint) in enumerate(zip(lives, checkpoints, strict=True)):
            with OnBehalfOf(life.slot):
                self._load(life, position, checkpoint)

    def module(self, life: Life) -> AbstractContextManager[torch.nn.Module]:
        """Return the life's model for the length of a block, in which it may be changed."""
        return nullcontext(life.model)

    def _build_stream(self, life: Life) -> Callable[[], np.random.Generator]:
        """It is called only if a model has to be built to load a checkpoint into."""
        return partial(stream, self.organism.config.seed, "build", life.generation, life.slot)

    def _load(self, life: Life, position: int, checkpoint: Checkpoint) -> None:
        rng = self._build_stream(life)
        life.model = self.models.loaded(checkpoint, life.traits, rng, position, is_alone=self.size == 1)
        life.last_weights = last_weights(checkpoint.optimizer)
        state = {
            name: one
            for name, one in checkpoint.optimizer.items()
            if not name.startswith((LAST, handed_on.PREFIX))
        }
        handed_on.restore(life.model, checkpoint.optimizer, self.organism.device)
        if nested.holds(state, _SCHEDULER_STEPS):
            life.scheduler_steps = nested.unpacked(_SCHEDULER_STEPS, state, torch.clone)
            del state[_SCHEDULER_STEPS + nested.OUTLINE]
        if self.organism.config.optimizer.inherit:
            life.optimizer_state = self._optimizer_state(state, checkpoint.weights, life.model)

    def _optimizer_state(self, saved: Tensors, weights: Tensors, model: torch.nn.Module) -> dict[str, Any]:
        """Return the state that a parent with these weights has saved, as this model's life gets it."""

        def given(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to("cpu", copy=True) if self.gives_host_state else tensor

        if not nested.holds(saved, _NESTED_STATE):
            fitted = shapes.fitted_optimizer(saved, weights, model) if self.models.is_shaped else saved
            return {name: given(tensor) for name, tensor in fitted.items()}
        # It does not name its parameters, so it cannot be fitted to a model of another shape.
        if self.models.is_shaped and _shapes(weights) != _shapes(model_state.tensors_of(model)):
            return {}
        return dict(nested.unpacked(_NESTED_STATE, saved, given))

    def set_compiled(self, is_compiled: bool) -> None:
        """Choose how later groups train. The first call with True compiles, and may raise NotCompilable.

        Call this before a group's models are loaded, as compiling uses their memory.
        """

    def train(self, lives: Sequence[Life]) -> None:
        """Train a group's models in place. All lives have the same number of steps."""
        config, first = self.organism.config, lives[0]
        seed_globals(stream(config.seed, "dropout", first.generation, first.slot), self.organism.device)
        self.organism.train(lives)

    @contextmanager
    def averaging(self, lives: Sequence[Life]) -> Iterator[None]:
        """Enter this around `train`, which calls `life.after_step`. The models end with their means."""
        means = [RunningMean() for _ in lives]
        for life, mean in zip(lives, means, strict=True):
            life.step_hooks.append(partial(_add_to_mean, mean, life.model, {}))
        yield
        for life, mean in zip(lives, means, strict=True):
            if not mean.count:
                raise RunFailed("evaluation.average needs train() to call life.after_step() after each step")
            life.last_weights = mean.swap_into(averaged_tensors(life.model))

    @torch.no_grad()
    def go_on_from_last(self, lives: Sequence[Life]) -> None:
        """Give the lives whose parents were averaged the weights with which those ended their training."""
        for life in (life for life in lives if life.last_weights):
            for name, tensor in averaged_tensors(life.model).items():
                tensor.copy_(shapes.overlaid(tensor, life.last_weights.get(name)))
            life.last_weights = {}

    def evaluate(self, lives: Sequence[Life], seed: int) -> Iterator[Mapping[str, Any]]:
        """Yield what the organism reports of each life. Each is evaluated from the same seed."""
        for life in lives:
            with OnBehalfOf(life.slot), self.module(life) as model:
                seed_globals_with(seed, self.organism.device)
                reported = self.organism.evaluate(model.eval(), life.traits)
            yield reported

    def add_noise(self, lives: Sequence[Life], sigma: float) -> None:
        """Frozen parameters get none."""
        for life in lives:
            seed, device = (
                noise_seed(self.organism.config.seed, life.generation, life.slot),
                self.organism.device,
            )
            with OnBehalfOf(life.slot):
                add_noise(trained_weights(life.model), sigma, seed, device)
                if life.last_weights:  # They get the same noise as their mean, and may be a checkpoint's.
                    life.last_weights = {name: one.clone() for name, one in life.last_weights.items()}
                    last = [
                        life.last_weights[name]
                        for name, one in life.model.named_parameters()
                        if name in life.last_weights
                    ]
                    add_noise(last, sigma, seed, device)

    @torch.no_grad()
    def add_noise_of(self, life: Life, seed: int, generation: int, coefficients: Sequence[float]) -> None:
        """Add to a model the standard noise that each slot of a generation had, times its coefficient."""
        weights = trained_weights(life.model)
        sums = [torch.zeros_like(one, dtype=torch.promote_types(one.dtype, torch.float32)) for one in weights]
        for slot, coefficient in enumerate(coefficients):
            if coefficient:
                add_noise(sums, coefficient, noise_seed(seed, generation, slot), self.organism.device)
                self.organism.heartbeat()
        for weight, total in zip(weights, sums, strict=True):
            weight.add_(total)
        life.last_weights = {}

    def have_nan_weights(self, lives: Sequence[Life]) -> list[bool]:
        return [has_nan_weights(life.model) for life in lives]

    def states(self, lives: Sequence[Life], scores: Sequence[np.ndarray | None]) -> list[Checkpoint]:
        """Return what a group's children inherit, with its scores by case.

        The tensors are valid until the next group is loaded.
        """
        states = []
        for position, (life, own) in enumerate(zip(lives, scores, strict=True)):
            with OnBehalfOf(life.slot):
                states.append(replace(self._state(life, position), scores=own))
        return states

    def _state(self, life: Life, position: int) -> Checkpoint:
        config = self.organism.config
        inherited = life.optimizer_state if config.optimizer.inherit else {}
        if not isinstance(inherited, dict):
            raise TypeError(
                f"life.optimizer_state must be a dict, such as optimizer.state_dict(), not {inherited!r:.100}"
            )
        if not all(isinstance(key, str) and isinstance(one, torch.Tensor) for key, one in inherited.items()):
            inherited = nested.packed(_NESTED_STATE, inherited)
        if life.scheduler_steps:
            inherited = inherited | nested.packed(_SCHEDULER_STEPS, life.scheduler_steps)
        last = {LAST + name: tensor for name, tensor in life.last_weights.items()}
        return replace(
            self.models.state(life.model, position), optimizer=inherited | last | handed_on.packed(life.model)
        )


def noise_seed(seed: int, generation: int, slot: int) -> int:
    return seed_from(stream(seed, "noise", generation, slot))


def _add_to_mean(mean: RunningMean, model: torch.nn.Module, tensors: dict[str, torch.Tensor]) -> None:
    """The tensors are found after the first step, which may have made lazy ones."""
    if not tensors:
        tensors |= averaged_tensors(model)
    mean.add(tensors)


def _shapes(weights: Tensors) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in weights.items() if model_state.EXTRA_STATE not in name}
