"""The attributes that `prepare` set on an organism, as a file in its data folder.

The user's own classes and functions are stored by name, and come back as the reading organism's.
So a kept object always runs the run's code, whatever else the process has imported under that name.
"""

import io
import pickle
import pkgutil
from collections.abc import Mapping
from typing import Any

import cloudpickle

from evo.organisms import fingerprint
from evo.organisms.interface import Organism

FILE = "attributes.pickle"
_SELF = "self"


def encoded(organism: Organism, attributes: Mapping[str, object]) -> bytes:
    defined = fingerprint.definitions(type(organism))
    names = {id(value): name for name, value in defined.items() if not name.endswith("<lambda>")}
    names[id(organism)] = _SELF

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, part: object) -> str | None:
            return names.get(id(part))

    Pickler(file := io.BytesIO()).dump(dict(attributes))
    return file.getvalue()


def restore(organism: Organism) -> None:
    """Sets them on a new instance, if its data folder has any."""
    if not (organism.folder / FILE).exists():
        return
    defined = fingerprint.definitions(type(organism)) | {_SELF: organism}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: Any) -> object:
            return defined[name] if name in defined else pkgutil.resolve_name(name)

    with (organism.folder / FILE).open("rb") as file:
        attributes = Unpickler(file).load()
    vars(organism).update(attributes)
    organism._evo_prepared = tuple(attributes)
