"""Which runs a study has. A study is a folder of ordinary runs, and keeps no state beside them."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

from ecology import InputError
from evo.config import Config
from evo.population.selection import Selection
from evo.runs.creation import create
from evo.runs.definition import Source, load_definition
from evo.runs.driver import extend
from evo.storage.drafts import check_vacant, discard
from evo.storage.run import StoredRun
from evo.studies.conditions import DRAWING, runs_in

MAX_RUNS = 1000
_NAME_LENGTH = 80
_NEUTRAL = {key: getattr(Selection(strength=0), key.removeprefix("selection.")) for key in DRAWING}

Overrides = dict[str, Any]


def create_study(
    config: Source,
    out: str | Path,
    *,
    seeds: int | Sequence[int] = 3,
    grid: Mapping[str, Sequence[Any]] | None = None,
    control: bool = False,
    sweep: tuple[str, Sequence[Any]] | None = None,
    overrides: Mapping[str, Any] | None = None,
    announce: Callable[[Path], None] = lambda run: None,
) -> list[Path]:
    """Make a run for each seed and each combination in `grid`, and return them, ready to evolve.

    A number of `seeds` counts up from the config's. `control` adds twins without selection. `sweep` is a
    trait and its values: each run is then one founder per value. Runs that are there already are kept,
    and get a higher total of generations if one is asked for.
    """
    out, grid, fixed = Path(out), grid or {}, dict(overrides or {})
    _check_design(seeds, grid, fixed, control)
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    first = load_definition(config, fixed | points[0]).config
    if sweep:
        if control:
            raise InputError("a sweep has no selection, so it needs no neutral control")
        fixed |= _swept(first, *sweep, [*fixed, *grid])
    if isinstance(seeds, int):
        seeds = range(first.seed, first.seed + seeds)
    conditions = dict(_conditions(config, fixed, points, control))
    # Seed by seed, so that a study that is cut short has every condition.
    members = {
        out / f"{name}seed-{seed}": settings | {"seed": seed}
        for seed in seeds
        for name, settings in conditions.items()
    }
    for seed in seeds:
        load_definition(config, fixed | points[0] | {"seed": seed})
    if StoredRun.exists(out) or not runs_in(out):
        _check_unused(out)
    # The runs that exist come first: if one has another config, nothing is added beside it.
    present = {path: StoredRun(path) for path in members if StoredRun.exists(path)}
    for path, run in present.items():
        create(config, path, overrides=members[path] | {"generations": run.config.generations}, exist_ok=True)
    siblings = [StoredRun(path) for path in runs_in(out)]
    for path in (path for path in members if path not in present):
        announce(path)
        _check_same_text(StoredRun(create(config, path, overrides=members[path])), siblings)
    total = load_definition(config, fixed | points[0]).config.generations
    for path in (path for path, run in present.items() if run.config.generations < total):
        extend(path, total)
    return list(members)


def _check_same_text(new: StoredRun, siblings: Sequence[StoredRun]) -> None:
    for old in siblings:
        same_source = all(old.config.task.get(k) == new.config.task.get(k) for k in ("corpus", "worlds"))
        if same_source and old.record.corpus_sha256 != new.record.corpus_sha256:
            discard(new)
            new.path.rmdir()
            raise InputError(f"the corpus has changed since {old.path} was made: give the study a new folder")


def _check_design(
    seeds: int | Sequence[int], grid: Mapping[str, Sequence[Any]], fixed: Overrides, control: bool
) -> None:
    count = seeds if isinstance(seeds, int) else len(seeds)
    if count < 1:
        raise InputError("a study needs at least one seed")
    for key, values in grid.items():
        if key == "seed":
            raise InputError("a grid cannot vary the seed: give the study its seeds")
        if key == "generations":
            raise InputError("a grid cannot vary the generations, as a longer run contains every shorter one")
        if key in fixed:
            raise InputError(f"{key} is both set and varied in the grid")
        if isinstance(values, str) or not isinstance(values, Sized) or not len(values):
            raise InputError(f"the grid needs a list of values for {key}")
    total = count * math.prod(map(len, grid.values())) * (2 if control else 1)
    if total > MAX_RUNS:
        raise InputError(f"this study could have {total:,} runs, above the limit of {MAX_RUNS:,}")


def _check_unused(out: Path) -> None:
    if StoredRun.exists(out):
        raise InputError(f"{out} holds a single run: give the study a folder of its own")
    # A crash while the first run was being made leaves its draft.
    if not (out.is_dir() and all(entry.name.startswith(".") for entry in out.iterdir())):
        check_vacant(out)


def _swept(config: Config, trait: str, values: Sequence[Any], given: Sequence[str]) -> Overrides:
    if trait not in config.traits:
        raise InputError(
            f"there is no trait {trait!r} to sweep; there is: {', '.join(config.traits) or 'none'}"
        )
    if not len(values):
        raise InputError(f"the sweep needs a list of values for {trait}")
    settings = {
        "generations": 0,
        "population.size": len(values),
        "selection.elites": 0,
        f"traits.{trait}.grid": list(values),
        f"traits.{trait}.initial": None,
    }
    if clash := [key for key in given if key in settings]:
        raise InputError(f"a sweep is one founder per value and no more, so it cannot take {clash[0]}")
    return settings


def _conditions(
    config: Source, fixed: Overrides, points: Sequence[Overrides], control: bool
) -> Iterator[tuple[str, Overrides]]:
    """The start of each distinct condition's folder names, and its settings."""
    candidates = [(_named(point), fixed | point) for point in points]
    if control:
        for point in points:
            kept = {key: value for key, value in point.items() if key not in DRAWING}
            candidates.append((f"{_named(kept)}neutral_", fixed | kept | _NEUTRAL))
    seen = set()
    for name, settings in candidates:
        if (resolved := load_definition(config, settings).config.model_dump_json()) not in seen:
            seen.add(resolved)
            yield name, settings


def _named(point: Overrides) -> str:
    texts = {key: v if isinstance(v, str) else json.dumps(v, default=str) for key, v in point.items()}
    return folder_name("_".join(f"{key}-{value}" for key, value in texts.items())) + "_" if point else ""


def folder_name(text: str) -> str:
    """A name of its own for each text, on any file system. It has no "=", which Parquet readers interpret."""
    plain = re.sub(r"[^a-z0-9_.+-]+", "-", text.lower()).lstrip(".")
    if plain == text and len(text) <= _NAME_LENGTH:
        return text
    return f"{plain[:_NAME_LENGTH]}-{hashlib.sha256(text.encode()).hexdigest()[:8]}".lstrip("-")
