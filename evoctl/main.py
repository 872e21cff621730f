"""The `evoctl` command: its subcommands, and the exit status of each kind of failure."""

import sys

import typer

from ecology import InputError
from evoctl.commands import check, ecology
from evoctl.output import say

app = typer.Typer(
    help="Evolve populations of language models, and ask where each model came from.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(check.check)
app.add_typer(ecology.app, name="ecology")


def main() -> None:
    try:
        app(prog_name="evoctl")
    except InputError as error:
        say(f"Error: {error}")
        sys.exit(2)
