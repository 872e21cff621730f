"""What an experiment is given, and what it gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from matplotlib.figure import Figure

import evo
from evo.runs.definition import Source, load_definition


@dataclass(frozen=True)
class Setup:
    out: Path
    corpora: Mapping[str, Path]
    paper_seeds: bool
    """F and G on one seed and without controls, as published."""
    scale: float

    def scaled(self, preset: Source, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """The overrides, with less of everything that takes time if the scale is below 1."""
        overrides = {**overrides, "resources.device": "cpu"}  # Runs go side by side, a core each.
        if self.scale == 1:
            return overrides
        config = load_definition(preset, overrides).config
        amounts = {
            "generations": config.generations,
            "base.steps": config.base.steps,
            "founders.steps": config.founders.steps,
            "development.steps": config.development.steps,
            "evaluation.sequences": config.evaluation.sequences or 1000,
        }
        return {**overrides, **{key: max(round(n * self.scale), 2) for key, n in amounts.items() if n}}


@dataclass(frozen=True)
class Finding:
    """A line of the table. One without an expectation is there to be read beside the published figure."""

    quantity: str
    published: str
    measured: str
    expected: str = ""
    holds: bool | None = None

    @classmethod
    def near(
        cls, quantity: str, published: Sequence[float], measured: Sequence[float], within: float, digits: int
    ) -> Self:
        holds = all(abs(ours - theirs) <= within for ours, theirs in zip(measured, published, strict=True))
        expected = f"within {within:g}" if within else "equal"
        return cls(quantity, listed(published, digits), listed(measured, digits), expected, holds)


def listed(values: Sequence[float], digits: int) -> str:
    return ", ".join(f"{value:.{digits}f}" for value in values)


class Experiment:
    letter: str
    title: str
    needs: tuple[str, ...] = ()
    """The corpora without which it cannot run."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.folder = setup.out / self.letter

    def create(self) -> list[Path]:
        """Make the runs that it needs, or find them, and return them with the longest first."""
        return []

    def findings(self, figure: Figure) -> list[Finding]:
        """Measure the evolved runs, and draw the paper's figure."""
        raise NotImplementedError

    def run(self, name: str, config: Source, overrides: Mapping[str, Any]) -> Path:
        scaled = self.setup.scaled(config, overrides)
        return evo.create(config, self.folder / name, overrides=scaled, exist_ok=True)
