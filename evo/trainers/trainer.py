"""The trainer seam, and its plainest case.

A trainer decides which births go together, and how their models are loaded, trained, evaluated and taken
back. A worker keeps one from birth to birth, with its models, compiled graphs and buffers. The cases are:

- `Trainer`, here: the organism's own `train`, on one life or several.
- `ModuleTrainer` in module.py: the same, with the model compiled if the run says so.
- `StackTrainer` in stack/trainer.py: many small models as the rows of one.
- `MicroGPTTrainer` in organisms/microgpt/trainer.py: the built-in model's kernels.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from evo.config import Config
from evo.population.traits import Traits
from evo.randomness import stream
from evo.storage.weights import Checkpoint
from evo.trainers import shapes
from evo.trainers.faults import OnBehalfOf
from evo.trainers.models import Models
from evo.trainers.process import seed_globals, seed_globals_with


@dataclass
class Life:
    """One individual's training, as `Organism.train` gets it."""

    model: Any
    traits: Traits
    rng: np.random.Generator
    learning_rates: NDArray[np.float64]
    """The learning rate of each step."""
    optimizer_state: dict[str, torch.Tensor]
    """The parent's state under `optimizer.inherit`, else empty. Training leaves the child's state here."""
    warnings: list[str] = field(default_factory=list)
    """Training may add warnings. The run's user sees each distinct one once."""
    teachers: Sequence[Any] = ()
    """With `reproduction.method = "distil"`: the donors' models, frozen and in eval mode."""
    speaker: Any = None
    """With `development.sampled_share`: the model whose text this life trains on, frozen and in eval mode."""
    generation: int = 0
    slot: int = 0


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
    gives_host_state = True
    """Whether a life gets its own copy of the optimiser's state on the CPU, as a user's `train` expects."""

    def __init__(self, organism: Trainee, models: Models, size: int = 1) -> None:
        self.organism, self.models = organism, models
        self.size = size
        """The most lives in a group."""

    def groups(self, slots: Sequence[int]) -> list[Sequence[int]]:
        """Split slots into the groups that train together: as few as possible, of even size."""
        count = -(-len(slots) // self.size)
        return [slots[len(slots) * n // count : len(slots) * (n + 1) // count] for n in range(count)]

    def build(self, life: Life, position: int, rng: np.random.Generator, *, share: bool = True) -> None:
        """Give the life a newly initialised model. `position` is its index in its group."""
        life.model = self.models.new(life.traits, rng, position, share=share, is_alone=self.size == 1)

    def load(
        self, life: Life, position: int, checkpoint: Checkpoint, rng: Callable[[], np.random.Generator]
    ) -> None:
        """Give the life a checkpoint's state. `rng` is called only if the model has to be built."""
        life.model = self.models.loaded(checkpoint, life.traits, rng, position, is_alone=self.size == 1)
        if self.organism.config.optimizer.inherit:
            state = checkpoint.optimizer
            if self.models.is_shaped:
                state = shapes.fitted_optimizer(state, checkpoint.weights, life.model)
            life.optimizer_state = {
                name: tensor.to("cpu", copy=True) if self.gives_host_state else tensor
                for name, tensor in state.items()
            }

    def set_compiled(self, is_compiled: bool) -> None:
        """Choose how later groups train. The first call with True compiles, and may raise NotCompilable.

        Call this before a group's models are loaded, as compiling uses their memory.
        """

    def train(self, lives: Sequence[Life]) -> None:
        """Train a group's models in place. All lives have the same number of steps."""
        config, first = self.organism.config, lives[0]
        seed_globals(stream(config.seed, "dropout", first.generation, first.slot), self.organism.device)
        self.organism.train(lives)

    def evaluate(self, lives: Sequence[Life], seed: int) -> Iterator[Mapping[str, Any]]:
        """Yield what the organism reports of each life. Each is evaluated from the same seed."""
        for life in lives:
            seed_globals_with(seed, self.organism.device)
            with OnBehalfOf(life.slot):
                reported = self.organism.evaluate(life.model.eval(), life.traits)
            yield reported

    def state(self, life: Life, position: int) -> Checkpoint:
        """Return what the life's children inherit. Its tensors are valid until the next group is loaded."""
        inherited = life.optimizer_state if self.organism.config.optimizer.inherit else {}
        return replace(self.models.state(life.model, position), optimizer=inherited)
