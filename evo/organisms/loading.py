"""Finding an organism's class, and keeping a user's code with the run so that every worker has it."""

import ast
import dis
import importlib
import io
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, reduce
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

import cloudpickle
import torch

from ecology import InputError
from evo.organisms.interface import Organism
from evo.settings import Settings
from evo.storage.record import GenerationSettings
from evo.storage.run import StoredRun

BUILT_IN = {
    "microgpt": "evo.organisms.microgpt.organism:MicroGPTOrganism",
    "huggingface": "evo.organisms.huggingface.organism:HuggingFaceOrganism",
    "canonicaliser": "evo.organisms.canonicaliser.organism:Canonicaliser",
}
_OUR_PACKAGES = {"ecology", "evo", "actors", "evoctl"}
_PICKLED_CLASS = "organism.pickle"
# The folder that we last put on sys.path, with the packages that its organism may import from it.
_added_paths: dict[str, set[str]] = {}


def reference(organism: type[Organism]) -> str:
    """How a config names a class."""
    name = f"{organism.__module__}:{organism.__qualname__}"
    return next((short for short, full in BUILT_IN.items() if full == name), name)


def find(name: str, folders: Sequence[Path] = ()) -> tuple[type[Organism], Path | None]:
    """The class of that name, and the folder of its source unless it is installed."""
    module, _, path = BUILT_IN.get(name, name).partition(":")
    if not (module and path) or module.endswith(".py") or "/" in module:
        raise InputError(
            f'organism cannot be {name!r}: give "my_module:MyClass" for a class in my_module.py, '
            f"or one of {', '.join(BUILT_IN)}"
        )
    root = next((folder for folder in folders if _sources(folder, _top(module))), None)
    with _explaining(name, root):
        if root:
            with _importing_from(root, _imported_sources(root, [module])):
                loaded = importlib.import_module(module)
        else:
            loaded = importlib.import_module(module)
        found = reduce(getattr, path.split("."), loaded)
    return checked(found), root or _root_of(module)


def checked(candidate: object) -> type[Organism]:
    if not (isinstance(candidate, type) and issubclass(candidate, Organism)):
        raise InputError(f"the organism {candidate!r} is not a subclass of evo.Organism")
    if not (isinstance(candidate.Settings, type) and issubclass(candidate.Settings, Settings)):
        raise InputError(f"{candidate.__name__}.Settings is not a subclass of evo.Settings")
    return candidate


def source_root(organism: type[Organism]) -> Path | None:
    """The folder from which a class's code imports its neighbours, unless it is installed."""
    return _root_of(organism.__module__)


def code_files(organism: type[Organism], name: str, root: Path | None) -> dict[str, bytes]:
    """What a process needs, beyond installed packages, to get this class: contents by relative path."""
    module = BUILT_IN.get(name, name).partition(":")[0]
    files, modules = {}, {module}
    importable = bool(root and _sources(root, _top(module))) or (root is None and module in sys.modules)
    if module == "__main__" or "<locals>" in name or not importable:
        # A class from a notebook, a script or a function has no module that a worker could import.
        pickled = io.BytesIO()
        pickler = _ListingPickler(pickled)
        pickler.dump(organism)
        files[_PICKLED_CLASS], modules = pickled.getvalue(), pickler.modules - {"__main__"}
    if root is not None:
        files |= {p.relative_to(root).as_posix(): p.read_bytes() for p in _imported_sources(root, modules)}
    return files


def stored(name: str, code: Path) -> type[Organism]:
    """The class of a run, from the run's own copy of its code where it has one."""
    if not (code / _PICKLED_CLASS).exists():
        return find(name, [code])[0]
    with _explaining(name, code), _importing_from(code, code.rglob("*.py")):
        return checked(_unpickled((code / _PICKLED_CLASS).read_bytes()))


def open_organism(
    run: StoredRun, device: torch.device, settings: GenerationSettings | None = None
) -> Organism:
    """An instance of a run's organism, by default under the settings of its next generation."""
    config = (settings or run.record.settings).config
    return stored(config.organism, run.code)(config, run.data, device)


class _ListingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes the modules that the pickle will import, when it is loaded or when its functions run."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()

    def persistent_id(self, part: object) -> None:
        if isinstance(part, ModuleType):
            self.modules.add(part.__name__)
        elif isinstance(part, type | FunctionType):
            self.modules.add(part.__module__ or "__main__")
        elif isinstance(part, CodeType):
            self.modules |= {op.argval for op in dis.get_instructions(part) if op.opname == "IMPORT_NAME"}


def _unpickled(pickled: bytes) -> object:
    """A class of its own. cloudpickle would overwrite the original's methods, and freeze their globals."""
    originals = cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID
    hidden = dict(originals)
    originals.clear()
    try:
        return cloudpickle.loads(pickled)
    finally:
        originals.update(hidden)


def _top(module: str) -> str:
    return module.partition(".")[0]


def _root_of(name: str) -> Path | None:
    if _top(name) in _OUR_PACKAGES:
        return None
    module = sys.modules.get(name)
    file = getattr(module, "__file__", None)
    if file is None:  # A notebook or a prompt.
        return Path.cwd()
    path = Path(file).absolute()
    installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    if any(path.parent.resolve().is_relative_to(Path(folder).resolve()) for folder in installed):
        return Path.cwd() if name == "__main__" else None
    # Under `python -m package.script`, only the spec has the module's real name.
    depth = getattr(getattr(module, "__spec__", None), "name", name).count(".")
    return path.parents[depth + 1 if path.name == "__init__.py" else depth]


def _sources(root: Path, package: str) -> list[Path]:
    """The files of a top-level module or package, if Python would take it from `root`."""
    folder, module = root / package, root / f"{package}.py"
    if not package or package in _OUR_PACKAGES:
        return []
    if not (folder / "__init__.py").is_file():
        if module.is_file():
            return [module]
        # A plain folder, such as wandb/ or datasets/, gives way to a library of its name.
        if not folder.is_dir() or getattr(PathFinder.find_spec(package), "origin", None):
            return []
    files = (file for file in folder.rglob("*.py") if file.is_file())
    return sorted(file for file in files if not any(p.startswith(".") for p in file.relative_to(root).parts))


def _imported_sources(root: Path, modules: Iterable[str]) -> list[Path]:
    """The files under `root` of these modules' packages, and of all that they import."""
    packages = sorted({_top(module) for module in modules})
    found = []
    for package in packages:  # Grows as it is walked.
        for path in _sources(root, package):
            found.append(path)
            packages += sorted(_imported_packages(path.read_bytes()).difference(packages))
    return found


@lru_cache(1024)
def _imported_packages(source: bytes) -> frozenset[str]:
    """Also inside functions. A file that does not parse is an error only if something imports it."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return frozenset()
    plain = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    absolute = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return frozenset(map(_top, plain + absolute))


@contextmanager
def _importing_from(root: Path, sources: Iterable[Path]) -> Iterator[None]:
    """Take these files from `root`, even if this process holds other versions, which it gets back after."""
    packages = {path.relative_to(root).parts[0].removesuffix(".py") for path in sources}
    _forget_last_organism()
    others, no_bytecode = _unloaded(packages), sys.dont_write_bytecode
    sys.path.insert(0, str(root))
    sys.dont_write_bytecode = True
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(root))
        sys.dont_write_bytecode = no_bytecode
        _unloaded({_top(name) for name in others})
        sys.modules.update(others)
        if str(root) not in sys.path:  # For imports inside the organism's methods.
            sys.path.append(str(root))
            _added_paths[str(root)] = packages - {_top(name) for name in others}


def _forget_last_organism() -> None:
    """Forget the last organism's modules, so that the next one does not get them for its own."""
    while _added_paths:
        root, packages = _added_paths.popitem()
        for name, module in _unloaded(packages).items():
            if not Path(getattr(module, "__file__", None) or root).is_relative_to(root):
                sys.modules[name] = module  # The caller has since imported its own.
        if root in sys.path:
            del sys.path[-1 - sys.path[::-1].index(root)]


def _unloaded(packages: set[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if _top(name) in packages}


@contextmanager
def _explaining(name: str, root: Path | None) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:  # A script may parse its arguments on import, and exit.
        frames = traceback.extract_tb(error.__traceback__)
        own = [
            f" ({f.filename}, line {f.lineno})" for f in frames if root and root in Path(f.filename).parents
        ]
        cause = f"{type(error).__name__}: {error}{own[-1] if own else ''}"
        raise InputError(f"cannot load the organism {name}: {cause}") from error
