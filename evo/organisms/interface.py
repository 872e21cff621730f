"""The little that the generation loop knows about a model and its task."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from numbers import Real
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from ecology import Ecology, InputError
from evo import settings
from evo.config import Config
from evo.organisms import optimizers
from evo.organisms.adamw import PlainAdamW, decay_of, is_dense
from evo.population.traits import Traits, TraitValues
from evo.rules import LATEST, RULES, Rules
from evo.storage.arrays import read_arrays

Arrays = Mapping[str, NDArray[Any]]


@dataclass
class Life:
    """One individual's training, as `Organism.train` gets it."""

    model: Any
    traits: Traits
    rng: np.random.Generator
    learning_rates: NDArray[np.float64]
    """One per step."""
    optimizer_state: dict[str, torch.Tensor]
    """The parent's under `optimizer.inherit`, else empty. Training leaves the child's here."""
    warnings: list[str] = field(default_factory=list)
    """Training may add to these. The run's user sees each distinct one once."""
    teachers: Sequence[Any] = ()
    """With `reproduction.method = "distil"`: the donors' models, frozen and in eval mode."""
    speaker: Any = None
    """With `development.sampled_share`: the model whose text this life trains on, frozen and in eval mode."""
    generation: int = 0
    slot: int = 0


@dataclass(frozen=True)
class Saved:
    """A model that a user already has."""

    name: str
    """As the config gives it."""
    tensors: Mapping[str, Any]
    folder: Path
    """Where a description of it may lie."""


class Organism:
    """Subclass this with `build`, `loss` and `evaluate`; the rest is optional.

    An instance serves many individuals, in no fixed order and in several processes, so it must carry
    nothing from one to the next. The global generators of torch, NumPy and Python are seeded before every
    call but that of `__init__`. Models are typed `Any` so that a subclass can name its own model's
    class.
    """

    Settings: ClassVar[type[settings.Settings]] = settings.Settings
    """Validates the config's `[task]` table."""

    training_settings: ClassVar[frozenset[str]] = frozenset()
    """The keys of `[task]` that change neither the data, the model nor the metrics: a run may alter them."""

    stack_size: int = 1
    """The most lives that one call of `train` gets. Above 1, training may use no global generator."""

    # Prefixed, as all plain names are the subclass's to choose. A stored run sets its own.
    _evo_rules: Rules = RULES[LATEST]
    _evo_cores: int = 1
    """For work whose bits do not depend on it: how many its worker may use, if above `resources.threads`."""
    _evo_prepared: tuple[str, ...] = ()
    """The attributes that come from `prepare`."""
    _evo_learns_from_samples: ClassVar[bool] = False
    """Whether it follows `development.sampled_share` and `evaluation.samples`."""
    _evo_function_keys: ClassVar[tuple[str, ...]] = ()
    """The keys of `[task]` that may name a `module:function`, which is then stored with the run."""
    _evo_functions: Mapping[str, Callable[..., Any]] = MappingProxyType({})
    """Those functions, by their keys."""

    def __init__(self, config: Config, folder: Path, device: torch.device) -> None:
        self.config = config
        self.settings: Any = self.Settings.model_validate(config.task)
        self.folder = folder
        """The run's data folder. `prepare` may write files of its own into it."""
        self.device = device
        self.heartbeat: Callable[[], None] = lambda: None
        """Call this during long work of your own, so that the worker is not taken for stuck."""

    def prepare(self, rng: np.random.Generator) -> Arrays:
        """Read or make the data, once, when the run is created. Raise InputError if it is unusable.

        Attributes that it sets on `self` are kept with the data.
        """
        return {}

    @cached_property
    def data(self) -> Arrays:
        """What `prepare` returned, from the run folder."""
        return read_arrays(self.folder)

    def check(self) -> None:
        """Raise InputError if the config does not suit the data. Called after `prepare`, and for a fork."""

    def build(self) -> torch.nn.Module:
        """A newly initialised model, on the CPU. As `build(self, traits)`, its shapes may follow those."""
        raise NotImplementedError(f"{type(self).__name__} must define build(self)")

    def loss(self, model: Any, traits: Traits, rng: np.random.Generator) -> torch.Tensor:
        """Draw a training batch with `rng`, and return its loss."""
        raise NotImplementedError(f"{type(self).__name__} must define loss(self, model, traits, rng)")

    def evaluate(self, model: Any, traits: Traits) -> Mapping[str, Any]:
        """Named numbers, the same names every time. Called in eval mode, without gradients.

        The name in `selection.sharing` has an array of scores, one for each case.
        """
        raise NotImplementedError(f"{type(self).__name__} must define evaluate(self, model, traits)")

    @property
    def metrics(self) -> Collection[str] | None:
        """The names that `evaluate` returns, if known, so that a misspelt risk is refused before training."""
        return None

    def optimizer(self, model: Any, traits: Traits) -> Any:
        """An optimiser, or one and its scheduler. By default AdamW, as `[optimizer]` sets it.

        `train` scales the groups' rates so that the fastest has the run's, and their weight decay likewise.
        """
        adam = self.config.optimizer
        decay = decay_of(adam, traits)
        fused = all(
            not p.is_complex() and (is_dense(p) or not self._evo_rules.trains_slices)
            for p in model.parameters()
        )
        return torch.optim.AdamW(
            model.parameters(), betas=adam.betas, eps=adam.eps, weight_decay=decay, fused=fused
        )

    def train(self, lives: Sequence[Life]) -> None:
        """Train each model in place. All the lives of a call have the same number of steps."""
        for life in lives:
            optimizer = self._evo_optimizer(life)
            optimizer.restore(life.optimizer_state)
            for rate in life.learning_rates:
                optimizer.step(float(rate), partial(_backward, self, life))
                self.heartbeat()
            life.warnings += optimizer.warnings()
            life.optimizer_state = optimizer.state() if self.config.optimizer.inherit else {}

    @property
    def worlds(self) -> Sequence[str]:
        """The sources of text, if training mixes several by the traits `share_WORLD`."""
        return ()

    @property
    def training_worlds(self) -> Sequence[str]:
        """Those of `worlds` that are not reserved for evaluation."""
        return self.worlds

    def ecology(self) -> Ecology:
        """For `ecology.measure`: the exact ecology over `worlds`. Called once, after `prepare`."""
        raise InputError(f"ecology.measure needs worlds of text, which {type(self).__name__} does not have")

    def predictions(
        self, model: Any, world: str, lengths: Sequence[int], limit: int
    ) -> Iterable[NDArray[np.floating]]:
        """For `ecology.measure`: per length, the next-token probabilities [prefix, token] after at most
        `limit` held-out prefixes of a world."""
        raise NotImplementedError(f"{type(self).__name__} must define predictions for ecology.measure")

    def sample(self, model: Any, prompt: str, tokens: int, temperature: float) -> str:
        """For `evoctl sample`: text from the model, of at most `tokens` new tokens."""
        raise InputError(f"{type(self).__name__} does not generate text")

    def export(self, model: Any, folder: Path) -> bool:
        """For `evoctl export`: write the model in a format of its own and return True, or return False."""
        return False

    @property
    def _evo_has_own_optimizer(self) -> bool:
        return getattr(self.optimizer, "__func__", None) is not Organism.optimizer

    def _evo_optimizer(self, life: Life) -> optimizers.Managed:
        is_plain = self._evo_rules.follows_own_optimizer and not self._evo_has_own_optimizer
        if is_plain and PlainAdamW.suits(life.model):
            return PlainAdamW(life.model, self.config.optimizer, life.traits)
        return self._evo_managed(life)

    def _evo_managed(self, life: Life) -> optimizers.UniformOptimizer:
        return optimizers.managed(self.optimizer, life.model, life.traits, self.config, self._evo_rules)

    @property
    def _evo_stack_rows(self) -> int:
        """Above 0: each run of so many slots is a stack, and `train` gets lives of one stack alone."""
        return 0

    @property
    def _evo_evaluates_stacks(self) -> bool:
        return False

    def _evo_evaluate_stack(self, models: Mapping[int, Any]) -> list[Mapping[str, Any]]:
        """What `evaluate` would return for each model. They are by slot, and of one stack."""
        raise NotImplementedError

    @property
    def _evo_is_shaped(self) -> bool:
        """Whether `build` gets an individual's traits."""
        return self._evo_rules.traits_shape_models and _takes_traits(type(self).build)

    def _evo_built(self, traits: Traits) -> torch.nn.Module:
        build: Callable[..., torch.nn.Module] = self.build
        return (
            build(traits=TraitValues(traits) if type(traits) is dict else traits)
            if self._evo_is_shaped
            else build()
        )

    def _evo_check(self) -> None:
        """`check`, with what a base class of ours has to check whatever its subclass does."""
        if not (isinstance(self.stack_size, Real) and not self.stack_size < 1):
            raise InputError(f"stack_size must be a number of 1 or more, not {self.stack_size!r}")
        if self._evo_stack_rows and self._evo_is_shaped:
            raise InputError("build(traits) may give models that cannot be stacked: set stack_size = 1")
        self.check()

    def _evo_adopted(self, models: Iterable[Saved]) -> Iterable[Mapping[str, Any]]:
        """Each of `founders.checkpoints`, as a state dict of what `build` makes."""
        return (saved.tensors for saved in models)

    def _evo_merged(self, model: Any) -> torch.nn.Module:
        """For `evoctl export --merged`: the base model with this adapter's update in its weights."""
        raise InputError("--merged is for a run with task.adapter")

    @classmethod
    def _evo_has_answers(cls, config: Config) -> bool:
        return False

    def _evo_answers(self, model: Any) -> list[dict[str, str | None]]:
        """For the report: a few rows of `prompt`, `expected`, the `base` model's answer and its `answer`."""
        return []


class Distilling(Organism):
    """An organism that can take `reproduction.method = "distil"`."""

    def distillation_loss(
        self, model: Any, teachers: Sequence[Any], traits: Traits, rng: np.random.Generator
    ) -> torch.Tensor:
        """In place of `loss`, for a child that has donors: a batch's loss against the teachers' outputs."""
        raise NotImplementedError(
            f"{type(self).__name__} must define distillation_loss(self, model, teachers, traits, rng)"
        )


@lru_cache(64)
def _takes_traits(build: Callable[..., object]) -> bool:
    return "traits" in inspect.signature(build).parameters


def _backward(organism: Organism, life: Life) -> None:
    if life.teachers and isinstance(organism, Distilling):
        organism.distillation_loss(life.model, life.teachers, life.traits, life.rng).backward()
    else:
        organism.loss(life.model, life.traits, life.rng).backward()
    if clip_norm := organism.config.optimizer.clip_norm:
        torch.nn.utils.clip_grad_norm_(life.model.parameters(), clip_norm)


def parts_kept_in_eval_mode(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Of a model as `build` returns it. One that is in eval mode as a whole has none."""
    if not any(module.training for module in model.modules()):
        return {}
    return {name: module for name, module in model.named_modules() if not module.training}


def in_train_mode(model: torch.nn.Module, rules: Rules) -> torch.nn.Module:
    """A model that comes from `build`, ready to train."""
    kept = parts_kept_in_eval_mode(model) if rules.keeps_eval_mode else {}
    model.train()
    for module in kept.values():
        module.training = False
    return model
