"""Finding an organism's class, and keeping a user's code with the run so that every worker has it."""

import ast
import importlib
import inspect
import site
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import cloudpickle

from ecology import InputError
from evo.organisms.interface import Organism

BUILT_IN = {
    "microgpt": "evo.organisms.microgpt.organism:MicroGPTOrganism",
    "huggingface": "evo.organisms.huggingface:HuggingFaceOrganism",
    "canonicaliser": "evo.organisms.canonicaliser.organism:Canonicaliser",
}
_OUR_PACKAGES = {"ecology", "evo", "actors", "evoctl"}
_PICKLED_CLASS = "organism.pickle"
_added_to_path: list[str] = []


def reference(organism: type[Organism]) -> str:
    """How a config names a class."""
    name = f"{organism.__module__}:{organism.__qualname__}"
    return next((short for short, full in BUILT_IN.items() if full == name), name)


def find(name: str, folders: Sequence[Path] = ()) -> tuple[type[Organism], Path | None]:
    """The class of that name, and the folder of its source unless it is installed."""
    module_name, _, class_name = BUILT_IN.get(name, name).partition(":")
    if not module_name or not class_name:
        raise InputError(f"organism cannot be {name!r}: give module:Class, or one of {', '.join(BUILT_IN)}")
    package = module_name.partition(".")[0]
    root = next((folder for folder in folders if _sources(folder, package)), None)
    try:
        found = _import_from(root, module_name) if root else importlib.import_module(module_name)
        for part in class_name.split("."):
            found = getattr(found, part)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot load the organism {name}: {type(error).__name__}: {error}") from error
    organism = checked(found)
    return organism, root or source_root(organism)


def checked(candidate: object) -> type[Organism]:
    if not (isinstance(candidate, type) and issubclass(candidate, Organism)):
        raise InputError(f"the organism {candidate!r} is not a subclass of evo.Organism")
    return candidate


def source_root(organism: type[Organism]) -> Path | None:
    """The folder from which a class's module was imported, if that is a user's folder."""
    module = organism.__module__
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None or module.partition(".")[0] in _OUR_PACKAGES:
        return None
    path = Path(file).resolve()
    installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    if any(path.is_relative_to(Path(folder).resolve()) for folder in installed):
        return None
    return path.parents[module.count(".") + (path.name == "__init__.py")]


def code_files(organism: type[Organism], name: str, root: Path | None) -> dict[str, bytes]:
    """What a process needs, beyond installed packages, to get this class: contents by relative path."""
    module = BUILT_IN.get(name, name).partition(":")[0]
    files: dict[str, bytes] = {}
    if module == "__main__" or "<locals>" in name:
        # A class from a notebook, a script or a function has no module that a worker could import.
        files[_PICKLED_CLASS] = cloudpickle.dumps(organism)
    if root is None:
        return files
    script = [Path(inspect.getfile(organism))] if module == "__main__" else []
    for path in _imported_sources(root, script or _sources(root, module.partition(".")[0])):
        if path not in script:
            files[path.relative_to(root).as_posix()] = path.read_bytes()
    return files


def stored(name: str, code: Path) -> type[Organism]:
    """The class of a run, from the run's own copy of its code where it has one."""
    if (code / _PICKLED_CLASS).exists():
        _search_last(code)
        return checked(cloudpickle.loads((code / _PICKLED_CLASS).read_bytes()))
    return find(name, [code])[0]


def _sources(root: Path, package: str) -> list[Path]:
    if package in _OUR_PACKAGES:
        return []
    module = root / f"{package}.py"
    return [module] if module.is_file() else sorted((root / package).rglob("*.py"))


def _imported_sources(root: Path, start: list[Path]) -> list[Path]:
    """The given files, and all under `root` that they import, also inside functions."""
    found = list(start)
    for path in found:  # Grows as it is walked.
        for node in ast.walk(ast.parse(path.read_bytes())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names = [node.module]
            for name in names:
                found += [file for file in _sources(root, name.partition(".")[0]) if file not in found]
    return found


def _import_from(root: Path, module: str) -> object:
    """Import a module from `root`, even if this process holds another version from another run."""
    sources = _imported_sources(root, _sources(root, module.partition(".")[0]))
    packages = {path.relative_to(root).parts[0].removesuffix(".py") for path in sources}

    def unloaded() -> dict[str, object]:
        return {key: sys.modules.pop(key) for key in list(sys.modules) if key.partition(".")[0] in packages}

    others, no_bytecode = unloaded(), sys.dont_write_bytecode
    sys.path.insert(0, str(root))
    sys.dont_write_bytecode = True
    importlib.invalidate_caches()
    try:
        return importlib.import_module(module)
    finally:
        sys.path.remove(str(root))
        sys.dont_write_bytecode = no_bytecode
        _search_last(root)
        if others:
            unloaded()
            sys.modules.update(others)  # type: ignore[arg-type]


def _search_last(root: Path) -> None:
    """Let imports inside the organism's methods find its neighbours, and not those of an earlier one."""
    if _added_to_path and _added_to_path[0] in sys.path:
        sys.path.remove(_added_to_path[0])
    _added_to_path[:] = [] if str(root) in sys.path else [str(root)]
    sys.path.extend(_added_to_path)
