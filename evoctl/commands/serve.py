"""`evoctl serve`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import ecology
from ecology import InputError
from evoctl.options import Source, opened

if TYPE_CHECKING:
    from evo.genealogy.queries import Genealogy


def serve(
    runs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RUN]...", help="Folders, beside all runs of a --redis; or names or ids there."
        ),
    ] = None,
    files: Annotated[
        list[Path] | None,
        typer.Option("--ecology", metavar="FILE", help="An ecology, served under its file's stem."),
    ] = None,
    redis: Source = None,
    host: Annotated[str, typer.Option(help="Beyond this machine, a token is needed.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    token: Annotated[
        str | None, typer.Option(envvar="EVO_TOKEN", help="Answer only those who send it.")
    ] = None,
) -> None:
    """Answer questions on runs and ecologies over HTTP, with a page that follows a live run."""
    from evo.genealogy.queries import list_runs
    from evo.runs.status import is_run
    from evoctl.server import app
    from evoctl.server.run_routes import run_router
    from evoctl.server.runs import Runs

    whole_server = None if runs else redis or os.environ.get("EVO_REDIS_URL")
    # A wrong URL should fail here, and not on the page.
    held = list_runs(url) if (url := redis or whole_server) else []
    known = {status[key] for status in held for key in ("name", "id")}
    folders = {run for run in runs or () if redis and run not in known and is_run(run)}
    genealogies = {run: opened(run, None if run in folders else redis) for run in runs or ()}
    whole_server = redis if folders else whole_server
    offered = Runs(list(genealogies.values()), whole_server)
    app.serve(
        host=host,
        port=port,
        token=token,
        ecologies=_ecologies(files or [], genealogies),
        routers=[run_router(offered)] if runs or whole_server else [],
    )


def _ecologies(files: list[Path], genealogies: "dict[str, Genealogy]") -> dict[str, ecology.Ecology]:
    """A run's own goes by the run's name, or by its id where that name is taken."""
    from evo.runs.status import RunView, is_run

    found = {}
    for file in files:
        if file.stem in found:
            raise InputError(f"two ecologies would be served as {file.stem}: rename {file}")
        found[file.stem] = ecology.load(file)
    for run, genealogy in genealogies.items():
        if genealogy.record.config.ecology.measure and is_run(run):
            view = RunView(run)
            found[view.id if view.name in found else view.name] = view.ecology()
    return found
