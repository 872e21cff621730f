"""Evolve populations of models in one process, and query their genealogies.

Names are imported on first use, so that reading a run does not pay for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ecology import InputError
from evo.errors import InputWarning, RunFailed

if TYPE_CHECKING:
    from evo.corpora.empirical import corpus_ecology
    from evo.genealogy.queries import Genealogy, list_runs, open_genealogy
    from evo.organisms.interface import Distilling, Life, Organism
    from evo.organisms.stacking.organism import Stacked
    from evo.runs.amending import amend
    from evo.runs.creation import create
    from evo.runs.driver import evolve
    from evo.runs.evaluating import evaluate
    from evo.runs.forking import fork
    from evo.runs.models import load_model
    from evo.runs.pruning import prune
    from evo.runs.replaying import replay
    from evo.settings import Settings
    from evo.studies.comparison import compare
    from evo.studies.design import create_study
    from evo.studies.probing import create_specialists, probe

_HOMES = {
    "Distilling": "organisms.interface",
    "Genealogy": "genealogy.queries",
    "Life": "organisms.interface",
    "Organism": "organisms.interface",
    "Settings": "settings",
    "Stacked": "organisms.stacking.organism",
    "amend": "runs.amending",
    "evaluate": "runs.evaluating",
    "compare": "studies.comparison",
    "corpus_ecology": "corpora.empirical",
    "create": "runs.creation",
    "create_specialists": "studies.probing",
    "create_study": "studies.design",
    "evolve": "runs.driver",
    "fork": "runs.forking",
    "list_runs": "genealogy.queries",
    "load_model": "runs.models",
    "open_genealogy": "genealogy.queries",
    "probe": "studies.probing",
    "prune": "runs.pruning",
    "replay": "runs.replaying",
}

__all__ = [
    "Distilling",
    "Genealogy",
    "InputError",
    "InputWarning",
    "Life",
    "Organism",
    "RunFailed",
    "Settings",
    "Stacked",
    "amend",
    "compare",
    "corpus_ecology",
    "create",
    "create_specialists",
    "create_study",
    "evaluate",
    "evolve",
    "fork",
    "list_runs",
    "load_model",
    "open_genealogy",
    "probe",
    "prune",
    "replay",
]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'evo' has no attribute {name!r}")
    return getattr(import_module(f"evo.{_HOMES[name]}"), name)
