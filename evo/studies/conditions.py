"""Sorting runs into conditions: runs whose settings differ in the seed alone are replicates."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ecology import InputError
from evo.config import Config
from evo.population.selection import Selection
from evo.settings import flattened
from evo.storage import individuals
from evo.storage.run import StoredRun, runs_under

DRAWING = tuple(f"selection.{name}" for name in Selection.model_fields if name not in ("risk", "maximize"))
"""The settings that say how parents are drawn, which a neutral control does not share."""
# A run that is extended, or cut short, is the same run as far as it goes.
_WITHOUT_EFFECT = ("generations", "checkpoint.", "resources.")
_TEXT = "corpus_sha256"


@dataclass
class Condition:
    settings: dict[str, object]
    """Dotted keys."""
    runs: dict[int, StoredRun] = field(default_factory=dict)
    """By seed."""
    label: str = ""

    @property
    def config(self) -> Config:
        return next(iter(self.runs.values())).config

    @property
    def generations(self) -> int:
        return max(run.config.generations for run in self.runs.values())

    @property
    def neutral(self) -> bool:
        return self.config.selection.strength == 0 and not self.config.selection.elites

    @property
    def apart_from_drawing(self) -> dict[str, object]:
        return {key: value for key, value in self.settings.items() if key not in DRAWING}

    def controls(self, other: "Condition") -> bool:
        return self.neutral and not other.neutral and self.apart_from_drawing == other.apart_from_drawing


def runs_in(path: Path) -> list[Path]:
    """The run itself, or those that a study's folder holds."""
    return [path] if StoredRun.exists(path) else runs_under(path)


def conditions(paths: Iterable[str | Path]) -> list[Condition]:
    """Those with selection come first. Runs that have no founders yet are left out."""
    found: dict[str, Condition] = {}
    for path in map(Path, paths):
        if not (held := runs_in(path)):
            cause = "it holds no run" if path.exists() else "there is no such folder"
            raise InputError(f"{path} is neither a run nor a study: {cause}")
        for run in sorted(map(StoredRun, held), key=lambda run: run.record.created):
            if (reached := individuals.last_generation(run)) is None:
                continue
            settings = _settings(run)
            replicates = found.setdefault(json.dumps(settings, sort_keys=True), Condition(settings)).runs
            # The same seed gives the same run, which must not count twice.
            twin = replicates.get(run.config.seed)
            if twin is None or reached > (individuals.last_generation(twin) or 0):
                replicates[run.config.seed] = run
    if not found:
        raise InputError("there is nothing to compare yet: no run has committed its founders")
    ordered = sorted(found.values(), key=lambda condition: condition.neutral)
    for condition in ordered:
        condition.runs = dict(sorted(condition.runs.items()))
        condition.label = _label(condition, ordered)
    return ordered


def _settings(run: StoredRun) -> dict[str, object]:
    settings = _effective(run.config) | {_TEXT: (run.record.corpus_sha256 or "")[:8]}
    for index, origin in enumerate(run.record.origins):
        prefix = f"forked{index + 1 if index else ''}"
        settings[f"{prefix}.at"] = origin.generation
        earlier = _effective(origin.config)
        settings |= {f"{prefix}.from.{k}": v for k, v in earlier.items() if v != settings.get(k)}
    return settings


def _effective(config: Config) -> dict[str, object]:
    flat = flattened(config.model_dump(mode="json", exclude={"seed"}))
    return {key: value for key, value in flat.items() if not key.startswith(_WITHOUT_EFFECT)}


def _label(condition: Condition, everyone: list[Condition]) -> str:
    """The settings that tell it from the others."""
    peers = [other for other in everyone if other.neutral == condition.neutral]
    parts = [
        f"{key}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"
        for key, value in condition.settings.items()
        if any(other.settings.get(key) != value for other in (peers if key in DRAWING else everyone))
    ]
    if any(part.startswith(("task.corpus=", "task.worlds=")) for part in parts):
        parts = [part for part in parts if not part.startswith(_TEXT)]
    if condition.neutral:
        return " ".join([*parts, "neutral"])
    return " ".join(parts) or ("selection" if condition.generations else "founders")
