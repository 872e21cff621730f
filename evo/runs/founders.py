"""`founders.checkpoints`: reading models that a user already has, so that a new run keeps them."""

import argparse
import json
import pickle
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch.nn.parameter import is_lazy

from ecology import InputError
from evo.genealogy.queries import open_genealogy
from evo.locations import Address, Location, located
from evo.organisms.built_in import BuiltIn, Saved
from evo.organisms.interface import Organism
from evo.organisms.loading import build_model, is_shaped
from evo.organisms.loops import folder
from evo.organisms.loops.organism import LoopOrganism
from evo.population.traits import founder_traits
from evo.runs.definition import split_checkpoint
from evo.runs.export import DESCRIPTION, kept_checkpoint
from evo.storage import model_state, nested
from evo.storage.run import StoredRun, shared_name, starting_weights
from evo.storage.stores import open_store
from evo.storage.weights import Checkpoint, plain
from evo.trainers.frozen import frozen_names

# Where training scripts put the state dict, and what DataParallel, torch.compile and Lightning put before
# its names.
_WRAPPERS = ("state_dict", "model_state_dict", "model_state", "model", "net", "weights")
_PREFIXES = ("module.", "_orig_mod.", "model.", "net.")
# Plain data that scripts save beside it, and torch does not know to be harmless.
_HARMLESS: list[Any] = [
    argparse.Namespace,
    np.ndarray,
    np.dtype,
    np.float64(0).__reduce__()[0],
    np.zeros(0).__reduce__()[0],
]
_HARMLESS += [type(np.dtype(code)) for code in "?bBhHiIlLefd"]
_IN_A_FOLDER = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)


def copy_starting_weights(draft: StoredRun, organism: Organism) -> list[str]:
    """Stores each checkpoint as the organism's model holds it, and returns their hashes."""
    hashes, names = [], draft.config.founders.checkpoints
    if isinstance(organism, LoopOrganism):
        return [_copy_folder(draft, slot, given) for slot, given in enumerate(names)]
    saved = map(_read, names)
    states = iter(
        _adopted(organism, saved)
        if names and isinstance(organism, BuiltIn)
        else (one.tensors for one in saved)
    )
    for slot, given in enumerate(names):
        model = build_model(organism, founder_traits(draft.config.traits, draft.config.seed, slot))
        try:
            with _naming(given):
                tensors = _named_as_in(model, next(states))
                if not is_shaped(organism):
                    model_state.load(model, tensors)
        except InputError as error:
            raise InputError(f"founders.checkpoints: {error}") from error
        if is_shaped(organism):  # Each founder that is dealt it takes its own overlap.
            checkpoint, common = Checkpoint({name: plain(tensor) for name, tensor in tensors.items()}), None
        else:
            checkpoint, common = Checkpoint.of(model, frozen_names(model)).split()
        files = {starting_weights(draft.config, slot): checkpoint}
        for name, part in (files | {shared_name(common.sha256): common} if common else files).items():
            (draft.folder / name).parent.mkdir(exist_ok=True)
            part.write(draft.folder / name)
        hashes.append(checkpoint.sha256)
    return hashes


def _copy_folder(draft: StoredRun, slot: int, given: str) -> str:
    """Store what a loop is to load: a folder that it saved, an export, or an individual of a run."""
    name, individual = split_checkpoint(given)
    path = located(name)
    if individual or StoredRun.exists(path):
        files = _read(given).tensors
        if not folder.is_folder(files):
            raise InputError(
                f"founders.checkpoints: {given} has a model's weights, and a loop loads a folder"
            )
    else:
        with _naming(given):
            local = open_store(path.parent).local(path.name) if isinstance(path, Address) else path
            if not local.is_dir():
                raise InputError(f"founders.checkpoints: {given} is not a folder, which a loop loads")
            files = folder.read_folder(local)
        files = {name: one for name, one in files.items() if folder.path_of(name) != DESCRIPTION}
    checkpoint, file = Checkpoint(files), draft.folder / starting_weights(draft.config, slot)
    file.parent.mkdir(exist_ok=True)
    checkpoint.write(file)
    return checkpoint.sha256


def _adopted(organism: BuiltIn, saved: Iterable[Saved]) -> Iterable[Mapping[str, Any]]:
    config = organism.config
    names = set(build_model(organism, founder_traits(config.traits, config.seed, 0)).state_dict())
    return organism.adopted(replace(one, tensors=_unwrapped(one.tensors, names)) for one in saved)


@contextmanager
def _naming(given: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError, EOFError, SafetensorError, zipfile.BadZipFile) as error:
        raise InputError(f"{given} cannot be used: {error}") from error


def _read(given: str) -> Saved:
    name, individual = split_checkpoint(given)
    path = located(name)
    with _naming(given):
        if individual or StoredRun.exists(path):
            run, row = StoredRun(path), open_genealogy(path).individual(individual or "best")
            return Saved(given, kept_checkpoint(run, row).weights, run.data)
        file = _file(path)
        return Saved(given, _tensors(file), file.parent)


def _file(path: Location) -> Path:
    name = path
    if isinstance(path, Address):
        path = open_store(path.parent).local(path.name)
    if not path.exists():
        raise InputError(f"{name} does not exist")
    if path.is_dir():
        if not (files := [path / file for file in _IN_A_FOLDER if (path / file).exists()]):
            raise InputError(f"{name} is neither a run nor an export: it has no {_IN_A_FOLDER[0]}")
        return files[0]
    return path


def _tensors(path: Path) -> Mapping[str, Any]:
    if path.name.endswith(".index.json"):
        shards = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
        return {name: tensor for shard in shards for name, tensor in _tensors(path.with_name(shard)).items()}
    if path.suffix.lower() == ".safetensors":
        return {name: tensor for name, tensor in load_file(path).items() if not name.startswith("optimizer/")}
    saved, odd = None, None
    try:
        with torch.serialization.safe_globals(_HARMLESS):
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, KeyError, IndexError) as error:
        odd = re.search(r"GLOBAL (\S+)", str(error))
    if not isinstance(saved, Mapping):
        held = f" (it holds a {odd[1]})" if odd else ""
        raise InputError(
            f"{path} is not a state dict that loads without running code{held}: "
            "save one with torch.save(model.state_dict(), FILE)"
        )
    return next((saved[key] for key in _WRAPPERS if isinstance(saved.get(key), Mapping)), saved)


def _named_as_in(model: torch.nn.Module, saved: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Return the tensors with the model's names and types. A tied one may come under any name."""
    state = model.state_dict()
    saved = _unwrapped(saved, state.keys())
    firsts = model_state.first_names(state)
    tensors: dict[str, torch.Tensor] = {}
    for name, value in saved.items():
        built = state.get(name)
        if isinstance(value, torch.Tensor) and isinstance(built, torch.Tensor) and not is_lazy(built):
            value = value.to(built.dtype)
        first = firsts.get(name, str(name))
        if first in tensors and not torch.allclose(tensors[first], value, 0, 0, equal_nan=True):
            raise ValueError(
                f"the model ties {name} to another tensor, from which it differs in the checkpoint"
            )
        tensors |= nested.packed(first, value)
    if saved and state and not saved.keys() & state.keys():
        raise ValueError(
            f"it has names such as {next(iter(saved))}, and the model such as {next(iter(state))}"
        )
    return tensors


def _unwrapped(saved: Mapping[str, Any], names: Collection[str]) -> Mapping[str, Any]:
    """Take off as many prefixes as makes the most names the model's, which may begin with `model.` too."""
    forms = [saved]
    while saved and (
        prefix := next((p for p in _PREFIXES if all(str(n).startswith(p) for n in saved)), None)
    ):
        saved = {name.removeprefix(prefix): value for name, value in saved.items()}
        forms.append(saved)
    return max(forms, key=lambda form: sum(name in names for name in form))
