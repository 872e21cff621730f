"""`evoctl report`."""

from typing import Annotated, Any

import typer

from evoctl.options import RunArgument, location
from evoctl.output import JsonFlag, print_json
from evoctl.report import write_report


def report(
    run: RunArgument,
    out: Annotated[Any, typer.Option(metavar="FOLDER", parser=location, help="Default: RUN/report.")] = None,
    trait: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Colour by this trait, or by `risk`. Default: the most selected."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a run's report as one HTML file, and its figures as PNG and SVG."""
    page = write_report(run, out, trait)
    if as_json:
        print_json({"report": str(page)})
    else:
        typer.echo(page)
