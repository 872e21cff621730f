"""run.json: what defines a run, and the seam that says which settings govern each generation."""

import platform
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version

from pydantic import Field

from evo.config import Config
from evo.settings import Settings

FORMAT = 1


def library_versions() -> dict[str, str]:
    """The versions on which a run's exact bits depend."""
    versions = {"python": platform.python_version()}
    for package in ("evo-ecology", "torch", "numpy", "transformers"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


@dataclass(frozen=True)
class GenerationSettings:
    """All that governs how a generation's parents are drawn and its individuals made."""

    config: Config
    rules: int
    """The version of the engine's rules. A run keeps the one that it was made with."""


class Origin(Settings):
    """Where a fork branched. The settings in `config` governed the generations before it."""

    id: str
    name: str
    generation: int
    config: Config


class Record(Settings):
    """The contents of run.json."""

    format: int = FORMAT
    id: str = Field(default_factory=lambda: uuid.uuid4().hex[:16])
    created: float = Field(default_factory=time.time)
    versions: dict[str, str] = Field(default_factory=library_versions)
    device: str | None = None
    """The kind that it last trained on: "cpu" or "cuda"."""
    corpus_sha256: str | None = None
    """Of the corpus's files, so that runs on different texts are not taken for replicates."""
    origins: tuple[Origin, ...] = ()
    """For a fork: the runs that it descends from, oldest first."""
    config: Config

    @property
    def settings(self) -> GenerationSettings:
        """Those of the generations still to come."""
        return GenerationSettings(self.config, rules=1)

    def settings_at(self, generation: int) -> GenerationSettings:
        for origin in self.origins:
            if generation <= origin.generation:
                return GenerationSettings(origin.config, rules=1)
        return self.settings

    def encoded(self) -> bytes:
        return self.model_dump_json(indent=2).encode()
