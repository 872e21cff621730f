"""What `prepare` set, as a file in the data folder: attributes, globals and environment variables.

The user's own classes and functions are stored by name, and come back as the reading organism's.
So a kept object always runs the run's code, whatever else the process has imported under that name.
Memory maps and the paths of outside files are stored as references, and come back from where those are now.
"""

import io
import os
import pickle
import pkgutil
import weakref
from collections.abc import Mapping
from typing import Any

import cloudpickle

from evo.organisms import fingerprint, references
from evo.organisms.interface import Organism
from evo.storage import migrate, task_secrets

FILE = "attributes.pickle"
"""A dict. A plain key is an attribute of the organism, and a dotted one a global or a class attribute."""
ENVIRONMENT = "os.environ"
"""The key of the variables. One that was removed has the value None."""
_SELF = "self"
_RESTORED: dict[int, tuple[tuple[str, ...], dict[str, object]]] = {}
"""The attributes' names and the globals of each instance, by id, as its class need not be hashable."""
_REPLACED: dict[str, tuple[str | None, str | None]] = {}
"""The variables that the last organism has set in this process: the value before, and its own."""


def encoded(organism: Organism, attributes: Mapping[str, object]) -> bytes:
    defined = fingerprint.definitions(type(organism))
    names = {id(value): name for name, value in defined.items() if not name.endswith("<lambda>")}
    names[id(organism)] = _SELF

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, part: object) -> object:
            text = part.decode("latin-1") if type(part) is bytes else part
            if type(text) is str and task_secrets.is_in(text):
                raise pickle.PicklingError("it holds a secret of [task]")
            return names.get(id(part)) or references.pickled(part)

    Pickler(file := io.BytesIO()).dump(dict(attributes))
    return file.getvalue()


def restore(organism: Organism) -> None:
    """Set them for a new instance, if its data folder has any."""
    reset_environment()
    if not (organism.folder / FILE).exists():
        return
    defined = fingerprint.definitions(type(organism)) | {_SELF: organism}

    class Unpickler(migrate.Unpickler):
        def persistent_load(self, name: Any) -> object:
            if not isinstance(name, str):
                return references.unpickled(organism.folder, name)
            return defined[name] if name in defined else pkgutil.resolve_name(name)

    with (organism.folder / FILE).open("rb") as file:
        kept = Unpickler(file).load()
    for name, value in kept.pop(ENVIRONMENT, {}).items():
        note_variable(name, os.environ.get(name), value)
        _set_variable(name, value)
    shared = {name: kept.pop(name) for name in list(kept) if "." in name}
    if shared:
        fingerprint.assign(type(organism), shared)
    vars(organism).update(kept)
    _RESTORED[id(organism)] = tuple(kept), shared
    weakref.finalize(organism, _RESTORED.pop, id(organism))


def prepared_values(organism: Organism) -> dict[str, object]:
    """Return what this instance has from `prepare`, by the names that its code uses."""
    names, shared = _RESTORED.get(id(organism), ((), {}))
    return {f"self.{name}": getattr(organism, name, None) for name in names} | shared


def note_variable(name: str, before: str | None, value: str | None) -> None:
    _REPLACED[name] = before, value


def reset_environment() -> None:
    """Take back the last organism's variables, so that the next one finds what a new process would."""
    while _REPLACED:
        name, (before, own) = _REPLACED.popitem()
        if os.environ.get(name) == own:
            _set_variable(name, before)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
