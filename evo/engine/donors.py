"""The steps by which a child takes from others than its parent."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch.nn.parameter import is_lazy

from evo.engine.births import Parent
from evo.engine.merging import Weights
from evo.engine.reshaping import overlaid
from evo.engine.work import Work
from evo.organisms.seeding import seed_globals
from evo.storage import model_state
from evo.storage.model_state import Tensors
from evo.storage.run import shared_name
from evo.storage.weights import Checkpoint

_Held = Callable[[Parent], Checkpoint]


def merge_with_donors(work: Work) -> None:
    """After the child has inherited from its parent, whose optimiser's state it keeps."""
    birth, module = work.birth, work.model.module
    assert birth.parent is not None and work.merge is not None
    state, own = module.state_dict(keep_vars=True), work.source(birth.parent).weights
    # The built-in methods take one donor after another. A user's may go to and fro.
    held = lru_cache(None if work.organism.config.reproduction.own_function else 1)(work.source)
    fetch = partial(_tensor, work, held)
    if work.organism._evo_is_shaped:
        own, fetch = model_state.tensors_of(module), partial(_fitted_tensor, work, held, state)
    buffers = {id(buffer) for buffer in module.buffers()}
    names = [
        name
        for name, tensor in state.items()
        if name in own
        and isinstance(tensor, torch.Tensor)
        and (tensor.is_floating_point() or tensor.is_complex())
        and (tensor.requires_grad or id(tensor) in buffers)
    ]
    passive = frozenset(name for name in names if not state[name].requires_grad)
    parents = [Weights(names, passive, partial(fetch, one)) for one in (birth.parent, *birth.donors.values())]
    seed_globals(work.stream("merge globals"), work.organism.device)
    with torch.no_grad():
        merged = work.merge(parents, work.life.traits, work.stream("merge"))
        if not isinstance(merged, Mapping):
            raise TypeError(f"reproduction.method must return a dict of tensors, not {merged!r:.100}")
        for name, given in merged.items():
            if name not in parents[0]:
                raise ValueError(
                    f"reproduction.method returned {name!r}, which is not among what it was given"
                )
            if (tensor := torch.as_tensor(given)).shape != state[name].shape:
                raise ValueError(
                    f"reproduction.method returned {name} as {model_state.described(tensor)}, "
                    f"and the model has {model_state.described(state[name])}"
                )
            state[name].copy_(tensor)


def _tensor(work: Work, held: _Held, source: Parent, name: str) -> torch.Tensor:
    checkpoint = held(source)
    if name in checkpoint.weights:
        return checkpoint.weights[name]
    assert checkpoint.shared is not None  # A buffer that training has not changed in this one.
    sha256 = checkpoint.shared.sha256
    return work.checkpoints.named(shared_name(sha256), sha256, work.birth.generation).weights[name]


def _fitted_tensor(work: Work, held: _Held, own: Tensors, source: Parent, name: str) -> torch.Tensor:
    """Where one of another shape has nothing to give, the child's own values stand in."""
    checkpoint = held(source)
    has_it = name in checkpoint.weights or (checkpoint.shared and name in checkpoint.shared.digests)
    return overlaid(own[name].detach(), _tensor(work, held, source, name) if has_it else None).cpu()


def take_teachers(work: Work) -> None:
    """Gives the life its donors' models."""
    work.life.teachers = [_frozen_model(work, donor) for donor in work.birth.donors.values()]


def take_speaker(work: Work) -> None:
    (speaker,) = work.birth.speakers.values()
    work.life.speaker = _frozen_model(work, speaker)


def _frozen_model(work: Work, source: Parent) -> torch.nn.Module:
    model = work.builder.blank(partial(work.stream, "build"), source.traits)
    if _trained(model.module) & _trained(work.model.module):  # `build` returns a model that it keeps.
        model = replace(model, module=copy.deepcopy(model.module), state=None)
    work.builder.load(model, work.source(source))
    module = model.module.to(work.organism.device).eval()
    for parameter in (p for p in module.parameters() if not is_lazy(p)):
        parameter.requires_grad_(False)
    return module


def _trained(module: torch.nn.Module) -> set[int]:
    return {id(parameter) for parameter in module.parameters() if parameter.requires_grad}


def warn_of_strangers(work: Work) -> None:
    """For an inspection. Networks that were trained from other random weights order their units otherwise."""
    config = work.organism.config
    if config.founders.checkpoints or not config.training_in(config.founders).steps or not config.generations:
        return

    def first_weights(purpose: str) -> list[float]:
        try:
            module = work.builder.new(work.stream(purpose), work.birth.traits, share=False).module
        except (Exception, SystemExit):  # The first birth will say so.
            return []
        return [
            float(p.detach().abs().sum()) for p in module.parameters() if p.requires_grad and not is_lazy(p)
        ]

    if first_weights("build") != first_weights("another build"):
        work.warnings.append(
            f"the founders start from independent random weights and are trained before reproduction.method "
            f'= "{config.reproduction.method}" mixes them, which rarely works: start them from one model '
            'with founders.checkpoints, set founders.steps = 0, or use "distil"'
        )
