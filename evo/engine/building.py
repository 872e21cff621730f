"""How a birth gets its model, and gives its checkpoint, doing nothing twice that is the same for all."""

import gc
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from evo.engine import reshaping
from evo.engine.blueprint import Blueprint, NoBlueprint
from evo.engine.checksums import Checksum, checksum
from evo.engine.frozen import FrozenTensors, frozen_names
from evo.engine.saving import LARGE_BYTES
from evo.organisms.changes import Marks, is_same, marks_of
from evo.organisms.interface import Organism
from evo.organisms.seeding import seed_globals
from evo.population.traits import Traits, founder_traits
from evo.randomness import stream
from evo.rules import Rules
from evo.storage import model_state
from evo.storage.model_state import Tensors
from evo.storage.weights import Checkpoint, Shared, plain


@dataclass(frozen=True)
class _Survey:
    """What two builds from different seeds show."""

    frozen: frozenset[str] = frozenset()
    constant: frozenset[str] = frozenset()
    """The frozen tensors that are equal in both."""
    blueprint: Blueprint | None = None


@dataclass
class Model:
    """A birth's module."""

    module: torch.nn.Module
    shared: Shared | None = None
    """The tensors that it had from a shared file before it trained."""
    state: Tensors | None = None
    """By their names in a checkpoint, where to load one is to copy into these."""


class Builder:
    """For one instance of an organism."""

    def __init__(self, organism: Organism, rules: Rules, tensors: FrozenTensors) -> None:
        self._organism, self._rules, self._tensors = organism, rules, tensors
        self._constants: Shared | None = None
        self._after_build: Marks = []

    @property
    def makes_plain_models(self) -> bool:
        """Whether they have no part in common, and no code of the user's runs to save or load them."""
        blueprint = self._survey.blueprint
        return blueprint is not None and blueprint.only_copies

    def new(self, rng: np.random.Generator, traits: Traits, *, share: bool) -> Model:
        """What `build` returns. With `share`, its constant tensors are the worker's one copy."""
        survey = self._survey
        model = Model(self._build(rng, traits))
        if share and survey.constant:
            if self._constants is None:
                state = model.module.state_dict()
                common = {name: plain(state[name]) for name in survey.constant if name in state}
                self._constants = self._tensors.store(Checkpoint(common, frozen=frozenset(common)))
            if shared := self._tensors.equal_in(model.module, self._constants, survey.constant):
                self._give(model, shared)
        return model

    def blank(self, rng: Callable[[], np.random.Generator], traits: Traits) -> Model:
        """A model that is of no use until a checkpoint is loaded into it. Mostly, `rng` is not called."""
        blueprint = self._survey.blueprint
        # If training has changed the organism, it may be `build` that resets it.
        if blueprint and is_same(self._after_build, marks_of(self._organism)):
            module, state = blueprint.model()
            return Model(module, state=state)
        return Model(self._build(rng(), traits))

    def load(self, model: Model, checkpoint: Checkpoint) -> None:
        if model.state and not checkpoint.shared and model_state.copied(checkpoint.weights, model.state):
            return
        common = self._give(model, checkpoint.shared) if checkpoint.shared else {}
        whole = replace(checkpoint, weights={**common, **checkpoint.weights})
        if self._organism._evo_is_shaped:
            whole = reshaping.fitted(whole, model.module)
        whole.load_into(model.module, self._rules)

    def optimizer_state(self, model: Model, checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
        """A copy of the checkpoint's, for a model that it has been loaded into."""
        if self._organism._evo_is_shaped:
            return reshaping.fitted_optimizer(checkpoint.optimizer, checkpoint.weights, model.module)
        return {name: tensor.clone() for name, tensor in checkpoint.optimizer.items()}

    def checkpoint(
        self, model: Model, trained: torch.nn.Module, optimizer: Tensors, scores: np.ndarray | None = None
    ) -> Checkpoint:
        """Of a model that is done with. It leaves out the shared tensors that are still as they were.

        `trained` is its module, unless the organism's `train` has given the life another.
        """
        survey = self._survey
        shared = model.shared and self._tensors.equal_in(trained, model.shared, survey.frozen)
        # It is written while the next birth trains. Only a model with a blueprint is known to be its alone.
        copy = survey.blueprint is None or trained is not model.module
        return Checkpoint.of(trained, optimizer, survey.frozen, shared, copy=copy, scores=scores)

    def sharing_all(self, checkpoint: Checkpoint) -> Checkpoint:
        """For a model that all individuals start from: all its frozen tensors go into a shared file."""
        rest, common = checkpoint.split()
        if common:
            self._tensors.store(common)
        return rest

    def sizes(self, module: torch.nn.Module, *, all_shared: bool) -> tuple[int, int]:
        """The bytes of an individual's own file, without an optimiser, and of the shared one."""
        names = self._survey.frozen if all_shared else self._survey.constant
        sizes = {name: tensor.nbytes for name, tensor in model_state.tensors_of(module).items()}
        shared = sum(size for name, size in sizes.items() if name in names)
        return sum(sizes.values()) - shared, shared

    def _give(self, model: Model, shared: Shared) -> Tensors:
        model.shared = shared
        # The lives of a stack must not see what the others do to theirs.
        return self._tensors.give(
            model.module, shared, self._survey.frozen, copy=self._organism.stack_size > 1
        )

    def _build(self, rng: np.random.Generator, traits: Traits) -> torch.nn.Module:
        seed_globals(rng, self._organism.device)
        module = self._organism._evo_built(traits)
        self._after_build = marks_of(self._organism)
        return module

    @cached_property
    def _survey(self) -> _Survey:
        """Its seeds are the run's, so every worker finds the same."""
        if not self._rules.reuses_builds or (first := self._sample(0)) is None:
            return _Survey()
        before, (checksums, blueprint, size) = self._after_build, first
        if size >= LARGE_BYTES:
            gc.collect()
        others, other, _ = self._sample(1) or ({}, None, 0)
        alike = blueprint and other and blueprint.is_like(other) and is_same(before, self._after_build)
        return _Survey(
            frozenset(checksums),
            frozenset(name for name in checksums if checksums[name] == others.get(name)),
            other if alike and other and not other.outlived_by_its_model() else None,
        )

    def _sample(self, index: int) -> tuple[dict[str, Checksum], Blueprint | None, int] | None:
        """Of a new model: the checksums of its frozen tensors, its blueprint and its bytes."""
        config = self._organism.config
        traits = founder_traits(config.traits, config.seed, slot=0)
        module = self._build(stream(config.seed, "survey", 0, index), traits)
        try:
            size = sum(tensor.nbytes for tensor in model_state.tensors_of(module).values())
        except TypeError:  # The inspection refuses such a model.
            return None
        names, state = frozen_names(module), module.state_dict()
        blueprint = None
        with suppress(NoBlueprint):
            blueprint = None if self._organism._evo_is_shaped else Blueprint(module, self._organism)
        return {name: checksum(state[name]) for name in names}, blueprint, size
