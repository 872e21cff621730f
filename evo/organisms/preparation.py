"""Running an organism's `prepare`, and keeping all that it made and set for the workers."""

import inspect
import os
import pickle
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import torch

from ecology import InputError
from evo.errors import warn
from evo.organisms import attributes, fingerprint, references
from evo.organisms.interface import Organism
from evo.organisms.loops.adapting import as_written
from evo.storage import task_secrets
from evo.storage.arrays import write_arrays

# Each instance gets these anew, from its run and its worker.
_GIVEN = {"config", "settings", "folder", "device", "heartbeat"}
_SET_EARLIER: WeakKeyDictionary[type, set[str]] = WeakKeyDictionary()
"""The globals that a class's `prepare` has set in this process. Setting them again changes nothing here."""


def prepare(organism: Organism, rng: np.random.Generator) -> None:
    """Fill the organism's folder with the arrays that `prepare` returns and with all that it sets.

    Raises InputError for a change that workers would silently go without.
    """
    with references.collecting(organism.folder) as referred:
        _prepare(organism, rng, referred)


def _prepare(organism: Organism, rng: np.random.Generator, referred: references.References) -> None:
    kind = type(organism)
    attributes.reset_environment()
    class_before, before = fingerprint.state(kind)[0], _attribute_digests(organism)
    environment, torch_before = dict(os.environ), _torch_settings()
    arrays = organism.prepare(rng)
    if not isinstance(arrays, Mapping | None):
        raise TypeError(f"prepare() must return a dict of NumPy arrays, not a {type(arrays).__name__}")
    referred.arrays = {name: place for name, one in (arrays or {}).items() if (place := referred.mapped(one))}
    write_arrays(
        organism.folder, {name: one for name, one in (arrays or {}).items() if name not in referred.arrays}
    )

    changed = {name for name, now in _attribute_digests(organism).items() if before.get(name) != now}
    if lost := [f"self.{name}" for name in sorted(changed & _GIVEN)]:
        raise InputError(
            f"prepare() changes {lost[0]}, which each worker gets anew: set an attribute of your own"
        )
    if lost := fingerprint.differing(torch_before, _torch_settings()):
        raise InputError(f"prepare() changes torch's {lost[0]}, but runs only once: do that in __init__")
    cached = {name for name in changed if isinstance(getattr(kind, name, None), cached_property)}
    if not arrays:
        cached.discard("data")  # It was assigned, in place of being returned.
    kept = {name: vars(organism)[name] for name in sorted(changed - cached)}
    kept |= _changed_globals(kind, class_before, fingerprint.reached_after(kind, "prepare", kept))
    later = {word for name in dir(kind) if name != "prepare" for word in fingerprint.mentioned(kind, name)}
    # A worker that lacks a new name fails if it needs it. With an old value it would go on wrong.
    stale = {*before, *dir(kind), *class_before}
    if later & {"getattr", "hasattr"}:  # So it would with a default.
        stale |= {name for name in kept if name.rpartition(".")[2] in later}
    kept = {name: value for name, value in kept.items() if _can_keep(organism, name, value, name in stale)}
    _guess_files(organism, kept, later, referred)
    if variables := _changed_variables(organism, environment, later):
        kept[attributes.ENVIRONMENT] = variables
    if kept:
        (organism.folder / attributes.FILE).write_bytes(attributes.encoded(organism, kept))


def _guess_files(
    organism: Organism, kept: Mapping[str, object], later: set[str], referred: references.References
) -> None:
    """Note the files that births may open: in what `prepare` set, and in the settings that they name."""
    is_loop = as_written(type(organism)) is not type(organism)  # It reads all of them in its births.
    referred.guess(value for name, value in organism.settings if is_loop or name in later)
    referred.guess(value for value in kept.values() if isinstance(value, Path | str))


def _attribute_digests(organism: Organism) -> dict[str, tuple[int, str]]:
    own = vars(organism).items()
    return {name: (id(value), "" if name in _GIVEN else fingerprint.digest(value)) for name, value in own}


def _torch_settings() -> dict[str, str]:
    return {
        "default dtype": str(torch.get_default_dtype()),
        "precision of matrix products": torch.get_float32_matmul_precision(),
    }


def _changed_globals(kind: type[Organism], before: Mapping[str, str], needed: set[str]) -> dict[str, object]:
    """Return the `needed` globals and class attributes that `prepare` has set, as under `module.K`."""
    names = _SET_EARLIER.setdefault(kind, set())
    now, values = fingerprint.state(kind)
    names |= {name for name in now if now[name] != before.get(name) and _was_there(name, before, now)}
    changed = {
        name: values[name] for name in sorted(names & needed & values.keys()) if not name.endswith(".prepare")
    }
    defined = {id(value) for value in fingerprint.definitions(kind).values()}
    for name, value in changed.items():
        is_own_function = inspect.isfunction(value) and id(value) in defined
        if is_own_function and name in before and name.endswith(f".{value.__name__}"):  # type: ignore[attr-defined]
            raise InputError(
                f"prepare() changes a closure or a default argument of {name}, but runs only once: "
                "keep that value in a global, or on self"
            )
    return changed


def _was_there(name: str, before: Mapping[str, str], now: Mapping[str, str]) -> bool:
    """Return False for the members of a class that only comes into reach through a new value."""
    bases = name if name.startswith(fingerprint.BASES) else fingerprint.BASES + name.rpartition(".")[0]
    return bases in before or bases not in now


def _changed_variables(
    organism: Organism, before: Mapping[str, str], later: set[str]
) -> dict[str, str | None]:
    """Return those that the user's code sets or reads. A library that sets its own does so on workers too.

    `later` has the words in the code that workers run.
    """
    in_prepare = fingerprint.mentioned(type(organism), "prepare")
    kept: dict[str, str | None] = {}
    for name in fingerprint.differing(before, os.environ):
        if not (name in in_prepare | later or "environ" in in_prepare):
            continue
        attributes.note_variable(name, before.get(name), value := os.environ.get(name))
        is_credential = task_secrets.names_a_secret(name) or "load_dotenv" in in_prepare
        is_secret = value and (is_credential or task_secrets.is_in_url(value))
        if cause := "a run stores no secret" if is_secret else _obstacle(organism, value):
            _do_without(f"the variable {name}", cause, "set it in __init__", is_needed=name in later)
        else:
            kept[name] = value
    return kept


def _can_keep(organism: Organism, name: str, value: object, is_needed: bool) -> bool:
    if cause := _obstacle(organism, value):
        _do_without(name if "." in name else f"self.{name}", cause, "make it a cached_property", is_needed)
    return not cause


def _obstacle(organism: Organism, value: object) -> str | None:
    """Return why a value cannot be stored, if it cannot."""
    try:
        pickled = attributes.encoded(organism, {"value": value})
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError) as error:
        return str(error)
    is_moving = organism.folder.parent.name.encode() in pickled  # The name of a draft is random.
    return "it names self.folder, which moves with the run" if is_moving else None


def _do_without(what: str, cause: str, remedy: str, is_needed: bool) -> None:
    message = f"prepare() sets {what}, which cannot be kept for the workers ({cause})"
    if is_needed:
        raise InputError(f"{message}: {remedy}")
    warn(f"{message}. If they need it, {remedy}")
