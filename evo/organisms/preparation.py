"""Running an organism's `prepare`, and keeping all that it made."""

import pickle
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from evo.errors import warn
from evo.organisms import attributes, fingerprint
from evo.organisms.interface import Organism
from evo.storage.arrays import write_arrays

# Each instance gets these anew, from its run and its worker.
_GIVEN = {"config", "settings", "folder", "device", "heartbeat"}


def prepare(organism: Organism, rng: np.random.Generator) -> None:
    """Fills the organism's folder with the arrays that `prepare` returns and the attributes that it sets."""
    kind = type(organism)
    class_before, before = fingerprint.fingerprint(kind), _attribute_digests(organism)
    arrays = organism.prepare(rng)
    if not isinstance(arrays, Mapping | None):
        raise TypeError(f"prepare() must return a dict of NumPy arrays, not a {type(arrays).__name__}")
    write_arrays(organism.folder, arrays or {})
    changed = {name for name, now in _attribute_digests(organism).items() if before.get(name) != now}
    cached = {name for name in changed if isinstance(getattr(kind, name, None), cached_property)}
    if not arrays:
        cached.discard("data")  # It was assigned, in place of being returned.
    kept = {name: vars(organism)[name] for name in sorted(changed - cached - _GIVEN)}
    kept = {name: value for name, value in kept.items() if _can_be_kept(name, value, organism)}
    if kept:
        (organism.folder / attributes.FILE).write_bytes(attributes.encoded(organism, kept))
    lost = [f"self.{name}" for name in sorted(changed & _GIVEN)]
    if lost := lost + fingerprint.differing(class_before, fingerprint.fingerprint(kind)):
        warn(
            f"prepare() changes {', '.join(lost)}, which workers will not see, as it runs only once: "
            "set an attribute of your own on self, or return an array"
        )


def _attribute_digests(organism: Organism) -> dict[str, tuple[int, str]]:
    own = vars(organism).items()
    return {name: (id(value), "" if name in _GIVEN else fingerprint.digest(value)) for name, value in own}


def _can_be_kept(name: str, value: object, organism: Organism) -> bool:
    try:
        pickled = attributes.encoded(organism, {name: value})
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError) as error:
        cause = str(error)
    else:
        if organism.folder.parent.name.encode() not in pickled:  # The name of a draft is random.
            return True
        cause = "it names self.folder, which moves with the run"
    warn(
        f"prepare() sets self.{name}, which cannot be kept for the workers ({cause}): "
        "make it a cached_property"
    )
    return False
