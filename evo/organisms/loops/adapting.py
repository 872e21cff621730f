"""The organism that runs a user's `evo.Trainable`, or a class or a function that was written for Tune."""

import inspect
import sys
from typing import Any

from evo.organisms.interface import Organism
from evo.organisms.loops.classes import TrainableOrganism
from evo.organisms.loops.organism import LoopOrganism
from evo.organisms.loops.trainable import Trainable


def adapted(loop: Any) -> type[Organism] | None:
    """Return a class that goes by the loop's name, or None if this is no loop."""
    members: dict[str, Any] = {}
    base: type[LoopOrganism]
    if isinstance(loop, type) and issubclass(loop, Trainable):
        base, members = TrainableOrganism, {"Settings": loop.Settings}
    elif _is_tunes_class(loop) or _takes_a_config(loop):
        from evo.organisms.loops import tune  # It imports Ray, which no other organism waits for.

        base = tune.TuneClassOrganism if isinstance(loop, type) else tune.TuneFunctionOrganism
    else:
        return None
    members |= {
        "loop": staticmethod(loop),
        "training_settings": frozenset(getattr(loop, "training_settings", ())),
        "__module__": loop.__module__,
        "__qualname__": getattr(loop, "__qualname__", "<locals>"),
    }
    return type(getattr(loop, "__name__", "trainable"), (base,), members)


def as_written(organism: Any) -> Any:
    """Return the user's own loop for a class from `adapted`, and anything else as it is."""
    is_adapted = isinstance(organism, type) and issubclass(organism, LoopOrganism) and organism.loop
    return organism.loop if is_adapted else organism


def _is_tunes_class(loop: object) -> bool:
    tune = sys.modules.get("ray.tune")
    return bool(tune and isinstance(loop, type) and issubclass(loop, tune.Trainable))


def _takes_a_config(loop: Any) -> bool:
    """Return whether it is a function, or a partial one, that can be called with one argument."""
    if not inspect.isfunction(getattr(loop, "func", loop)):
        return False
    try:
        inspect.signature(loop).bind({})
    except TypeError:
        return False
    return True
