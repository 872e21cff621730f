"""Evolve populations of models in one process, and query their genealogies.

Names are imported on first use, so that reading a run does not pay for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ecology import InputError
from evo.errors import RunFailed

if TYPE_CHECKING:
    from evo.creation import create
    from evo.driver import evolve
    from evo.forking import fork
    from evo.genealogy.queries import Genealogy, list_runs, open_genealogy
    from evo.models import load_model
    from evo.organisms.interface import Life, Organism
    from evo.settings import Settings

_HOMES = {
    "Genealogy": "genealogy.queries",
    "Life": "organisms.interface",
    "Organism": "organisms.interface",
    "Settings": "settings",
    "create": "creation",
    "evolve": "driver",
    "fork": "forking",
    "list_runs": "genealogy.queries",
    "load_model": "models",
    "open_genealogy": "genealogy.queries",
}

__all__ = [
    "Genealogy",
    "InputError",
    "Life",
    "Organism",
    "RunFailed",
    "Settings",
    "create",
    "evolve",
    "fork",
    "list_runs",
    "load_model",
    "open_genealogy",
]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'evo' has no attribute {name!r}")
    return getattr(import_module(f"evo.{_HOMES[name]}"), name)
