"""`evoctl runs` and `evoctl prune`: looking after the runs that one has."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from evoctl.options import RunArgument, location
from evoctl.output import JsonFlag, print_json, print_table, say, shown


def runs(
    context: typer.Context,
    folder: Annotated[
        Any, typer.Argument(metavar="[FOLDER]", parser=location, help="Default: the working folder.")
    ] = None,
    redis: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            envvar="EVO_REDIS_URL",
            help="Those that Redis holds. With FOLDER, only if it is typed.",
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the runs in a folder or on a Redis server, with how far each is and its best individual."""
    from evo.runs.status import runs_in_folder, runs_in_redis

    if folder and (source := context.get_parameter_source("redis")) and source.name == "ENVIRONMENT":
        redis = None
    folder = folder or (None if redis else Path())
    held = [*(runs_in_folder(folder) if folder else ()), *(runs_in_redis(redis) if redis else ())]
    if as_json:
        return print_json(held)
    if not held:
        return typer.echo("No runs.")
    keys = ["id", "state", "generation", "generations", "population", "organism"]
    print_table(
        ["name", *keys, "best"],
        ([run.get("path", run["name"]), *map(run.get, keys), _best(run)] for run in held),
    )
    for run in held:
        if "goal" not in run:
            say(f"Warning: {run['error']}")
    return None


def _best(run: dict[str, Any]) -> str | None:
    if run.get("best_id") is None:
        return None
    return f"{run['goal']['name']} {shown(run['goal']['sign'] * run['best_risk'])}"


def prune(
    run: RunArgument,
    keep_last: Annotated[int, typer.Option(min=1, metavar="N", help="Keep the last N generations.")] = 1,
    keep_every: Annotated[int, typer.Option(min=0, metavar="N", help="Keep every Nth generation too.")] = 0,
    yes: Annotated[bool, typer.Option("--yes", help="Remove it. Without this, nothing is changed.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Free disk: say which old weights can go, and with --yes remove them. The best's always stay."""
    from evo.runs import prune

    found = prune.prune(run, keep_last=keep_last, keep_every=keep_every, remove=yes)
    if as_json:
        return print_json(found)
    if not found["checkpoints"]:
        return typer.echo(f"{run} has no weights beyond those to keep.")
    generations = ", ".join(map(str, found["generations"]))
    typer.echo(
        f"{'Removed' if yes else 'This would remove'} {found['checkpoints']:,} checkpoints "
        f"({found['bytes'] / 1e6:,.1f} MB) of these generations: {generations}.\n"
        "The run can still be resumed and queried, and --replay makes a removed individual again."
    )
    options = f"{f' --keep-last {keep_last}' if keep_last > 1 else ''}"
    options += f" --keep-every {keep_every}" if keep_every else ""
    return None if yes else typer.echo(f"To remove them: evoctl prune {shlex.quote(str(run))}{options} --yes")
