"""The attributes that `prepare` set on an organism, as a file in its data folder.

The user's own classes and functions are stored by name, and come back as the reading organism's.
So a kept object always runs the run's code, whatever else the process has imported under that name.
"""

import io
import pkgutil
import weakref
from collections.abc import Mapping
from typing import Any

import cloudpickle

from evo.organisms import fingerprint
from evo.organisms.interface import Organism
from evo.storage import migrate

FILE = "attributes.pickle"
_SELF = "self"
_RESTORED: dict[int, tuple[str, ...]] = {}
"""The names that each instance has been given, by its id, as a user's class need not be hashable."""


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

    class Unpickler(migrate.Unpickler):
        def persistent_load(self, name: Any) -> object:
            return defined[name] if name in defined else pkgutil.resolve_name(name)

    with (organism.folder / FILE).open("rb") as file:
        attributes = Unpickler(file).load()
    vars(organism).update(attributes)
    _RESTORED[id(organism)] = tuple(attributes)
    weakref.finalize(organism, _RESTORED.pop, id(organism))


def prepared_names(organism: Organism) -> tuple[str, ...]:
    """Return the attributes of this instance that come from `prepare`."""
    return _RESTORED.get(id(organism), ())
