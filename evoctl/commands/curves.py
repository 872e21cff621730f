"""`evoctl curves`."""

from typing import Annotated

import typer

from evoctl.options import Individual, Run, Source, opened
from evoctl.output import JsonFlag, print_json, print_table, say

_POINTS_IN_A_TABLE = 50


def curves(
    run: Run,
    individual: Individual = "best",
    points: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="At most so many; 0 is all. Default: 50, or 1000 with --json."),
    ] = None,
    redis: Source = None,
    as_json: JsonFlag = False,
) -> None:
    """What training logged along an individual's line, from its founder's first step."""
    from evo.genealogy.curves import MOST_POINTS

    if points is None:
        points = MOST_POINTS if as_json else _POINTS_IN_A_TABLE
    line = opened(run, redis).line_curves(individual, points)
    if as_json:
        return print_json(line.points())
    if not line.series:
        return typer.echo("Nothing was logged along this line. evo.log(NAME=NUMBER) records a point.")
    keys = ["step", "generation", *line.series]
    titles = [key if key.isprintable() else repr(key) for key in keys]
    print_table(titles, ([point.get(key) for key in keys] for point in line.points()))
    if len(line.steps) < line.stored:
        say(f"These {len(line.steps):,} points are means of {line.stored:,}; --points 0 gives all.")
    return None
