"""The command that sets runs side by side."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import evo
from ecology import InputError
from evo.locations import Located, Location
from evoctl.options import location
from evoctl.output import JsonFlag, Summary, format_estimate, print_json, print_table, quantity_name, say


def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Runs, or folders of runs.")],
    metric: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Show this beside the risk and the traits.")
    ] = None,
    figure: Annotated[
        Any,
        typer.Option(
            metavar="FILE", parser=location, help="Draw the conditions over each other: .png or .svg."
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Group runs that differ in their seed alone, and give means with 95% intervals."""
    if figure and Path(figure.name).suffix.lower() not in (".png", ".svg"):
        raise InputError(f"--figure must end in .png or .svg, and {figure} does not")
    show_comparison(runs, metric or [], figure, as_json)


def show_comparison(
    runs: Sequence[Located], metrics: Sequence[str], figure: Location | None, as_json: bool = False
) -> None:
    conditions = evo.compare(runs)
    names = _quantities(conditions, metrics)
    if as_json:
        print_json(conditions)
    else:
        _print(conditions, names)
    if figure:
        from evoctl.report.overlay import write_overlay

        write_overlay(conditions, names, figure)
        say(f"Figure: {figure}")


def _quantities(conditions: Sequence[Summary], metrics: Sequence[str]) -> list[str]:
    held = list(dict.fromkeys(name for condition in conditions for name in condition["quantities"]))
    known = [name.removeprefix("metric_") for name in held if name.startswith("metric_")]
    asked = [name if name in known else name.removeprefix("metric_") for name in metrics]
    if unknown := [name for name in asked if name not in known]:
        raise InputError(f"no run has the metric {unknown[0]!r}; they have: {', '.join(known)}")
    if not asked and all(condition["sweep"] for condition in conditions):
        asked = known[:5]  # A sweep has little else to show.
    return [name for name in held if not name.startswith("metric_") or name.removeprefix("metric_") in asked]


def _print(conditions: Sequence[Summary], names: Sequence[str]) -> None:
    evolved = [condition for condition in conditions if not condition["sweep"]]
    columns = {"first": "founders", "last": "last", "price": "Price term", "above_control": "above control"}
    for name in names:
        if not (rows := [(c, c["quantities"][name]) for c in evolved if name in c["quantities"]]):
            continue
        keys = [key for key in columns if any(quantity[key] for _, quantity in rows)]
        print_table(
            [quantity_name(name), "seeds", "generation", *(columns[key] for key in keys)],
            (
                [c["label"], len(c["seeds"]), _reached(c), *(format_estimate(q[key]) for key in keys)]
                for c, q in rows
            ),
        )
        typer.echo()
    if paired := [condition for condition in evolved if condition["baseline"]]:
        _print_best(paired)
    for condition in (condition for condition in conditions if condition["sweep"]):
        sweep = condition["sweep"]
        shown = {name: sweep["quantities"][name] for name in names if name in sweep["quantities"]}
        typer.echo(f"{condition['label']}, seeds: {len(condition['seeds'])}")
        print_table(
            [sweep["trait"], *map(quantity_name, shown)],
            zip(sweep["values"], *(map(format_estimate, column) for column in shown.values()), strict=True),
        )
        typer.echo()
    typer.echo("Population means, averaged over seeds, ± a 95% interval where there are two seeds or more.")


def _print_best(conditions: Sequence[Summary]) -> None:
    typer.echo(
        "Best against best, paired by seed. The baseline is random search with the same founders and steps."
    )
    keys = ("best", "baseline_best", "above_baseline")
    print_table(
        ["", "of", "best", "baseline's best", "above baseline"],
        (
            [
                c["label"],
                quantity_name(c["selected_on"]),
                *(format_estimate(c["quantities"][c["selected_on"]][key]) for key in keys),
            ]
            for c in conditions
        ),
    )
    typer.echo()


def _reached(condition: Summary) -> str:
    reached, total = condition["generation"], condition["generations"]
    return str(reached) if reached == total else f"{reached} of {total}"
