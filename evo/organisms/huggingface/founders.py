"""Adapters that were made elsewhere, as founders: each keeps its update, at the run's rank and scale."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import torch

from ecology import InputError
from evo.errors import warn
from evo.organisms.built_in import Saved
from evo.organisms.huggingface.adapters import DOWN, UP
from evo.organisms.huggingface.library import ADAPTER_CONFIG
from evo.organisms.huggingface.settings import Adapter

Factors = dict[str, torch.Tensor]
_OTHER_KINDS = (
    "use_dora",
    "alpha_pattern",
    "rank_pattern",
    "modules_to_save",
    "lora_bias",
    "alora_invocation_tokens",
    "layer_replication",
)
"""With any of these, an adapter's update is not its scaled product alone."""
_CHANGING_THE_BASE = ("pissa", "olora", "loftq", "corda")


def adopted(
    models: Iterable[Saved], new: Factors, settings: Adapter, base: str, *, merges: bool
) -> Iterator[Factors]:
    """`new` is an adapter of the run's with an update of 0.

    Where the rank has room, each gets rows of its own in one DOWN factor that all have alike. A mean of
    their factors is then the mean of their updates.
    """
    given = [(saved.name, *_factors(saved, new, settings, base)) for saved in models]
    ranks = {name: rank for name, _, rank in given}
    starts = {name: sum(list(ranks.values())[:place]) for place, name in enumerate(ranks)}
    side_by_side = sum(ranks.values()) <= settings.rank
    common = {name: factor.clone() for name, factor in new.items()}
    for name, factors, rank in given if side_by_side else ():
        for key in (key for key in factors if key.endswith(DOWN)):
            common[key][starts[name] : starts[name] + rank] = factors[key]
    downs = [[factor for key, factor in sorted(own.items()) if key.endswith(DOWN)] for _, own, _ in given]
    if merges and not side_by_side and not all(_equal(downs[0], other) for other in downs):
        raise InputError(
            f"task.adapter.rank = {settings.rank} has no room for founders.checkpoints side by side, so a "
            f"merge of their factors would not merge their updates: set it to {sum(ranks.values())} or more"
        )
    for name, factors, rank in given:
        state, start = {key: factor.clone() for key, factor in common.items()}, starts[name] * side_by_side
        for key, factor in factors.items():
            state[key].narrow(0 if key.endswith(DOWN) else 1, start, rank).copy_(factor)
        yield state


def _equal(these: list[torch.Tensor], those: list[torch.Tensor]) -> bool:
    return len(these) == len(those) and all(map(torch.equal, these, those))


def _factors(saved: Saved, new: Factors, settings: Adapter, base: str) -> tuple[Factors, int]:
    """At the run's scale, and their rank."""
    rank, scale = _rank_and_scale(saved, base)
    if rank > settings.rank:
        raise InputError(
            f"{saved.name} has the rank {rank}, which is above task.adapter.rank = {settings.rank}"
        )
    factors = {}
    for given, factor in saved.tensors.items():
        if (name := given.replace(".default.", ".")) not in new:
            remedy = (
                "add its layer to task.adapter.modules"
                if name.endswith((DOWN, UP))
                else "it is no plain LoRA"
            )
            raise InputError(f"{saved.name} has {name}, which the run's adapter lacks: {remedy}")
        fitting = (rank, new[name].shape[1]) if name.endswith(DOWN) else (new[name].shape[0], rank)
        if factor.shape != fitting:
            raise InputError(
                f"{saved.name} is for another base model: {name} is {list(factor.shape)}, not {list(fitting)}"
            )
        factors[name] = factor.float() * (scale / settings.scale if name.endswith(UP) else 1)
    layers = [{name.removesuffix(end) for name in factors if name.endswith(end)} for end in (DOWN, UP)]
    if not factors or layers[0] != layers[1]:
        raise InputError(
            f"{saved.name} lacks a factor of {min(layers[0] ^ layers[1], default='every layer')}"
        )
    return factors, rank


def _rank_and_scale(saved: Saved, base: str) -> tuple[int, float]:
    file = saved.folder / ADAPTER_CONFIG
    if not file.exists():
        raise InputError(f"{saved.name} is not an adapter, as it has no {file.name} to give its scale")
    try:
        config: Mapping[str, Any] = json.loads(file.read_bytes())
        odd = [key for key in _OTHER_KINDS if config.get(key)]
        odd += ["peft_type"] if config.get("peft_type") != "LORA" else []
        odd += (
            ["init_lora_weights"]
            if str(config.get("init_lora_weights")).startswith(_CHANGING_THE_BASE)
            else []
        )
        if odd:
            raise InputError(f"{saved.name} is no plain LoRA: it has {odd[0]} = {config.get(odd[0])}")
        made_for = config.get("base_model_name_or_path")
        if made_for and PurePath(made_for).name.casefold() != PurePath(base).name.casefold():
            warn(f"{saved.name} was made for the model {made_for}, and task.model is {base}")
        rank = int(config["r"])
        return rank, config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{file} cannot be read: {error!r}") from error
