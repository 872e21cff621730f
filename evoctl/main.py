"""The `evoctl` command: its subcommands, and the exit status of each kind of failure."""

import atexit
import gc
import sys

import typer

from ecology import InputError
from evo.errors import RunFailed
from evoctl.commands import (
    canonicaliser,
    check,
    compare,
    control,
    corpus,
    ecology,
    evolve,
    lineage,
    models,
    report,
    runs,
    serve,
    stats,
    study,
)
from evoctl.options import BadOption
from evoctl.output import printing_warnings, say

app = typer.Typer(
    help="Evolve populations of language models, and ask where each model came from.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(evolve.app)
app.add_typer(control.app)
app.add_typer(runs.app)
app.command()(check.check)
app.add_typer(stats.app)
app.command()(report.report)
app.command()(serve.serve)
app.add_typer(models.app)
app.add_typer(study.app)
app.command()(compare.compare)
app.add_typer(corpus.app, name="corpus")
app.add_typer(lineage.app, name="lineage")
app.add_typer(ecology.app, name="ecology")
app.add_typer(canonicaliser.app, name="canonicaliser")


@app.callback()
def _plain_warnings(context: typer.Context) -> None:
    context.with_resource(printing_warnings())


def main() -> None:
    # Searching the libraries' objects for cycles, as they load and again at exit, costs a run a second.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    try:
        app(prog_name="evoctl")
    except (InputError, BadOption, OSError) as error:
        say(f"Error: {error}")
        sys.exit(2)
    except RunFailed as error:
        say(f"Error: {error}")
        sys.exit(1)
