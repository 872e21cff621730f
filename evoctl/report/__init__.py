"""A run in figures and words."""

from pathlib import Path


def write_report(run: Path, out: Path | None = None, trait: str | None = None) -> Path:
    """Write the report into `out`, by default RUN/report, and return its HTML file.

    `trait` colours the genealogy; by default it is the one that selection moved most.
    """
    from evoctl.report import document  # The live page and `stats` use this package without matplotlib.

    return document.write(Path(run), out, trait)
