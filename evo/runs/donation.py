"""What a run's way of reproducing asks of its code."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ecology import InputError
from evo.config import Config
from evo.organisms import loading
from evo.organisms.interface import Distilling, Organism
from evo.organisms.packing import Packed
from evo.organisms.sources import travelling_sources


def check_can_distil(config: Config, kind: type[Organism]) -> None:
    if (
        config.reproduction.parents > 1
        and config.reproduction.method == "distil"
        and not issubclass(kind, Distilling)
    ):
        raise InputError(
            f'reproduction.method = "distil" needs an evo.Distilling, which {config.organism} is not'
        )


def function_sources(config: Config, folders: Sequence[Path]) -> Packed:
    """The files of the user's own method, if the config has one and it is not installed."""
    if not (name := config.reproduction.own_function) or not (root := loading.function(name, folders)[1]):
        return Packed({}, None, None)
    found = travelling_sources(root, [name.partition(":")[0]], loading.added_paths)
    return Packed({path: file.read_bytes() for path, file in found.items()}, None, root)


def together(organism: Packed, function: Packed) -> Packed:
    if clash := [path for path, text in function.files.items() if organism.files.get(path, text) != text]:
        raise InputError(f"the organism and reproduction.method have different modules called {clash[0]}")
    return replace(organism, files=organism.files | function.files, source=organism.source or function.source)


def check_has_function(config: Config, code: Path) -> None:
    """For settings that are changed without new code."""
    try:
        has_it = function_sources(config, [code]).source in (None, code)
    except InputError as error:
        raise InputError(f"{error}. `resume --update-code` gives a run new code") from error
    if not has_it:
        raise InputError(
            f"the run has no copy of {config.reproduction.method}: set it with `resume --update-code`"
        )
