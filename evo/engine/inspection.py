"""Looking at a new model and its optimiser, before any training, for what will not do as its author meant."""

import inspect
from collections.abc import Iterator

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from evo.config import Optimizer
from evo.engine.failures import Unsuitable
from evo.engine.neighbours import dependence
from evo.engine.noise import normal
from evo.organisms import optimizers
from evo.organisms.interface import Organism, parts_kept_in_eval_mode
from evo.organisms.stacking.comparing import differences
from evo.organisms.stacking.organism import Stacked
from evo.population.traits import Traits
from evo.rules import Rules
from evo.storage import model_state

_NOISE_SAMPLE = 10_000
"""The weights of each tensor on which the noise is tried."""
_NOTABLE_SHARE = 0.05
_OLDER = "this run keeps the older rules that it was made with, under which"


def inspect_organism(organism: Organism, model: torch.nn.Module, traits: Traits, rules: Rules) -> list[str]:
    """Warnings about a model that is newly built. Raises Unsuitable if it cannot be stored."""
    try:
        model_state.tensors_of(model)
    except TypeError as error:
        raise Unsuitable(f"the model of {organism.config.organism} cannot be stored: {error}") from None
    found = [*_lost_noise(model, organism.config.mutation.weight_sigma), *_lost_state(model, rules)]
    mating, parameters = organism.config.reproduction, list(model.parameters())
    if mating.parents > 1 and parameters and not any(parameter.requires_grad for parameter in parameters):
        found.append(
            "donors give no parameter, as all are frozen: leave requires_grad on for those that should evolve"
        )
    if isinstance(organism, Stacked) and organism._evo_stack_rows:
        found += differences(organism) or dependence(organism)
    if organism._evo_has_own_optimizer:
        try:
            own = optimizers.UniformOptimizer(organism.optimizer, model, traits, organism.config)
        except (Exception, SystemExit):
            return found
        found += _unused_settings(organism, own, traits)
        if type(organism).train is Organism.train:
            found += _rates(organism, own, traits, rules)
    return found


def _lost_noise(model: torch.nn.Module, sigma: float) -> Iterator[str]:
    trained = [p for p in model.parameters() if p.requires_grad and not is_lazy(p) and p.numel()]
    if not (sigma and trained):
        return
    rng = np.random.default_rng(0)
    unchanged: dict[torch.dtype, float] = {}
    for parameter in trained:
        weights = parameter.detach().flatten()[:: -(-parameter.numel() // _NOISE_SAMPLE)]
        noise = normal(rng, weights.shape).to(weights)
        lost = float((weights.add(noise, alpha=sigma) == weights).float().mean()) * parameter.numel()
        unchanged[parameter.dtype] = unchanged.get(parameter.dtype, 0.0) + lost
    if (share := sum(unchanged.values()) / sum(p.numel() for p in trained)) > _NOTABLE_SHARE:
        coarsest = max(unchanged, key=lambda dtype: unchanged[dtype])
        remedy = "" if coarsest.itemsize >= 4 else "keep the trained weights in float32 (with autocast), or "
        yield (
            f"mutation.weight_sigma = {sigma:g} leaves {share:.0%} of the weights unchanged, as "
            f"{str(coarsest).removeprefix('torch.')} rounds the noise away: {remedy}raise it"
        )


def _lost_state(model: torch.nn.Module, rules: Rules) -> Iterator[str]:
    for name, module in model.named_modules():
        kind, part = type(module), name or "the model"
        if kind.get_extra_state is torch.nn.Module.get_extra_state:
            continue
        if not rules.inherits_extra_state:
            yield f"{_OLDER} the extra state of {part} is not inherited"
        elif kind.set_extra_state is torch.nn.Module.set_extra_state:
            yield f"{part} has get_extra_state but no set_extra_state, so that state is not inherited"
    parts = [name for name in parts_kept_in_eval_mode(model) if name]
    if parts and not rules.keeps_eval_mode:
        yield f"{_OLDER} the part {parts[0]}, which build() puts in eval mode, trains in train mode"
    elif parts and not model.training:  # As a pretrained model is, once it has been given a new head.
        training = next(name for name, module in model.named_modules() if module.training)
        yield (
            f"build() returns a model in eval mode but for {training}, so the rest trains in eval mode, "
            "without dropout: if it should not, end build() with .train()"
        )


def _unused_settings(organism: Organism, own: optimizers.UniformOptimizer, traits: Traits) -> Iterator[str]:
    config, kind = organism.config, type(own.optimizer).__name__
    for key in ("betas", "eps"):
        wanted = getattr(config.optimizer, key)
        taken = any(np.array_equal(group.get(key, ()), wanted) for group in own.groups)
        if wanted != Optimizer.model_fields[key].default and not taken:
            yield (
                f"optimizer.{key} has no effect, as optimizer() makes its own {kind}: "
                f"give it self.config.optimizer.{key} there"
            )
    wants_decay = optimizers.run_decay(traits, config) is not None and "weight_decay" not in own.traits_read
    if wants_decay and not any(optimizers.decay_shares(own.optimizer)):
        yield f"weight_decay has no effect, as no group of the organism's {kind} takes any"


def _rates(
    organism: Organism, own: optimizers.UniformOptimizer, traits: Traits, rules: Rules
) -> Iterator[str]:
    config, groups = organism.config, own.groups
    peak = optimizers.peak_rate(groups, own.scheduler)
    default = inspect.signature(type(own.optimizer).__init__).parameters.get("lr")
    is_chosen = peak not in (0, default and default.default, config.development.lr)
    # Rates that differ may be there for their ratio alone, once the run's own has been chosen.
    is_ratio = len({group.get("lr") for group in groups}) > 1
    run_has_chosen = config.development.lr != type(config.development).model_fields["lr"].default
    if is_chosen and "lr" not in traits and not (is_ratio and run_has_chosen):
        yield (
            f"the rate {peak:g} that optimizer() sets is replaced by development.lr, "
            f"which is {config.development.lr:g}: set it there"
        )
    is_scheduled = any("initial_lr" in group for group in groups)
    if not rules.follows_own_optimizer:
        if is_ratio or is_scheduled:
            yield f"{_OLDER} every group of the optimiser gets the run's rate at every step"
        if "weight_decay" in traits and "weight_decay" not in own.traits_read:
            yield f"{_OLDER} the trait weight_decay does not reach an organism's own optimiser"
        if own.unzeroed:
            yield f"{_OLDER} the gradients that its optimiser leaves out pile up, and count in clip_norm"
    elif is_scheduled and own.scheduler is None:
        yield (
            "optimizer() makes a scheduler that it does not return, so only your own code steps it: "
            "return (optimizer, scheduler) to have it stepped"
        )
