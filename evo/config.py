"""Everything that defines a run. docs/configuration.md describes each key."""

from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, JsonValue, model_validator

from ecology import InputError
from evo.population.selection import Selection
from evo.population.traits import Trait, Traits, Value
from evo.settings import Settings

MAX_POPULATION = 100_000
MAX_STEPS = 100_000_000

Steps = Annotated[int, Field(ge=0, le=MAX_STEPS)]
Rate = Annotated[float, Field(ge=0)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Schedule = Literal["constant", "linear"]


class Population(Settings):
    size: int = Field(16, ge=1, le=MAX_POPULATION)
    inherit: Literal["weights", "base", "recipe"] = "weights"


class Development(Settings):
    """How a child trains."""

    steps: Steps = 100
    lr: Rate = 0.001
    schedule: Schedule = "constant"
    warmup: Steps = 0
    lr_decay: float = Field(1.0, gt=0, le=1)


class EarlyStage(Settings):
    """Training that comes before the first child. What is not set is as in `development`."""

    steps: Steps | None = None
    lr: Rate | None = None
    schedule: Schedule | None = None
    warmup: Steps | None = None


class Founders(EarlyStage):
    one_world: bool = False


class Base(EarlyStage):
    traits: dict[str, Value] = Field(default_factory=dict)


class Optimizer(Settings):
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: float = Field(1e-8, gt=0)
    weight_decay: float = Field(0.0, ge=0)
    clip_norm: float | None = Field(None, gt=0)
    inherit: bool = False


class Mutation(Settings):
    weight_sigma: float = Field(0.0, ge=0)


class Evaluation(Settings):
    sequences: int | None = Field(None, ge=1)
    before_mutation: bool = False


class Behaviour(Settings):
    """The `[ecology]` table: measuring which worlds a model tells apart."""

    measure: bool = False
    tau: float | None = Field(None, ge=0)
    prefixes: int = Field(160, ge=1)


class Stopping(Settings):
    patience: int | None = Field(None, ge=1)
    min_delta: float = Field(0.0, ge=0)


class Checkpoint(Settings):
    keep_last: int = Field(2, ge=1)
    keep_every: int = Field(10, ge=0)


class Resources(Settings):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: int = Field(1, ge=1, le=1024)
    gpus_per_worker: float = Field(1.0, ge=0, le=1)
    retries: int = Field(5, ge=0)
    silent_seconds: float = Field(30.0, gt=0)
    stall_seconds: float = Field(1800.0, gt=0)
    wait_seconds: float = Field(600.0, gt=0)


class Config(Settings):
    organism: str = "microgpt"
    seed: int = Field(0, ge=0)
    generations: int = Field(10, ge=0)
    population: Population = Population()
    # The organism validates this table. It is plain data here, so that reading a run needs no organism.
    task: dict[str, JsonValue] = Field(default_factory=dict)
    traits: dict[str, Trait] = Field(default_factory=dict)
    base: Base = Base()
    founders: Founders = Founders()
    development: Development = Development()
    optimizer: Optimizer = Optimizer()
    mutation: Mutation = Mutation()
    evaluation: Evaluation = Evaluation()
    ecology: Behaviour = Behaviour()
    selection: Selection = Selection()
    stopping: Stopping = Stopping()
    checkpoint: Checkpoint = Checkpoint()
    resources: Resources = Resources()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.selection.elites > self.population.size:
            raise ValueError(f"selection.elites is above population.size, which is {self.population.size}")
        if self.optimizer.inherit and self.population.inherit != "weights":
            raise ValueError('optimizer.inherit needs population.inherit = "weights"')
        for name, value in self.base.traits.items():
            if name not in self.traits:
                raise ValueError(f"base.traits.{name} is not a trait of this run")
            if not self.traits[name].allows(value):
                raise ValueError(f"base.traits.{name} must be {self.traits[name].domain}")
        self.check_trait_range("lr", 0, np.inf)
        self.check_trait_range("weight_decay", 0, np.inf)
        return self

    def check_trait_range(self, name: str, low: float, high: float) -> None:
        """Raise InputError if the run has this trait and it can leave the range that its reader needs."""
        if trait := self.traits.get(name):
            values = trait.choices or trait.bounds
            if not all(not isinstance(value, str) and low <= value <= high for value in values):
                raise InputError(f"traits.{name} must be a number within [{low:g}, {high:g}]")

    def learning_rates(
        self, stage: EarlyStage | None, generation: int, traits: Traits
    ) -> NDArray[np.float64]:
        """The rate of each training step in an early stage, or (with None) in a child's development."""
        course = self.development.model_copy(update=stage.model_dump(exclude_none=True) if stage else {})
        step = np.arange(course.steps)
        rates = np.full(course.steps, float(traits.get("lr", course.lr)) * course.lr_decay**generation)
        if course.warmup:
            rates *= np.minimum((step + 1) / course.warmup, 1)
        if course.schedule == "linear":
            rates *= 1 - step / course.steps
        return rates
