"""The user's own functions that a config names, such as a way of reproducing or a reward: their sources."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ecology import InputError
from evo.config import Config
from evo.organisms import loading
from evo.organisms.built_in import BuiltIn
from evo.organisms.interface import Organism
from evo.organisms.package import Packed
from evo.organisms.sources import travelling_sources

NOTHING = Packed({}, None, None)
_REMEDY = "First store it with `resume --update-code`, setting only the key that names it"


def sources(config: Config, kind: type[Organism], folders: Sequence[Path]) -> Packed:
    """The files of those that are not installed."""
    packed = NOTHING
    for name in names(config, kind):
        if root := loading.function(name, folders)[1]:
            found = travelling_sources(root, [name.partition(":")[0]], loading.added_paths)
            packed = together(
                packed, Packed({path: file.read_bytes() for path, file in found.items()}, None, root)
            )
    for script in _scripts(config, kind):
        # Python looks beside a script for what it imports.
        found = {script.name: script} | travelling_sources(script.parent, [script.stem], loading.added_paths)
        files = {path: file.read_bytes() for path, file in found.items()}
        packed = together(packed, Packed(files, None, script.parent))
    return packed


def _scripts(config: Config, kind: type[Organism]) -> list[Path]:
    if not issubclass(kind, BuiltIn):
        return []
    return list(dict.fromkeys(script for own in config.in_all_eras for script in kind.scripts(own)))


def together(code: Packed, more: Packed) -> Packed:
    if clash := [path for path, text in more.files.items() if code.files.get(path, text) != text]:
        raise InputError(f"the config's organism and functions have different modules called {clash[0]}")
    return replace(code, files=code.files | more.files, source=code.source or more.source)


def check_stored(config: Config, kind: type[Organism], code: Path) -> None:
    """Raise InputError unless the run has a copy of each function that these settings name."""
    for script in (script for script in _scripts(config, kind) if not (code / script.name).is_file()):
        raise InputError(f"the run has no copy of {script.name}. {_REMEDY}")
    for name in names(config, kind):
        try:
            root = loading.function(name, [code])[1]
        except InputError as error:
            raise InputError(f"{error}. {_REMEDY}") from error
        if root not in (None, code):
            raise InputError(f"the run has no copy of {name}. {_REMEDY}")


def names(config: Config, kind: type[Organism]) -> list[str]:
    methods = dict.fromkeys(own.reproduction.own_function for own in config.in_all_eras)
    return [*filter(None, methods), *loading.task_functions(kind, config).values()]
