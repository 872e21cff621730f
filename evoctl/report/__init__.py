"""A run in figures and words."""

from evo.locations import Located, Location, located

PAGE = "report.html"


def write_report(run: Located, out: Location | None = None, trait: str | None = None) -> Location:
    """Write the report into `out`, by default RUN/report, and return its HTML file.

    `trait` colours the genealogy; by default it is the one on which selection acted most surely.
    """
    from evoctl.report import document  # The live page and `stats` use this package without matplotlib.

    return document.write(located(run), out, trait)


def has_report(run: Location) -> bool:
    from evo.runs.status import read_file

    return read_file(run / "report" / PAGE) is not None
