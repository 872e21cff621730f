"""The commands that get texts."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from evoctl.output import say

app = typer.Typer(help="Get the paper's texts.", no_args_is_help=True)


@app.command()
def fetch(
    name: Annotated[str, typer.Argument(metavar="NAME", help="alice, commedia or manifesto.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Default: a folder in ~/.cache/evo-ecology.")
    ] = None,
    mirror: Annotated[
        str | None, typer.Option(metavar="URL", help="A site laid out as www.gutenberg.org is.")
    ] = None,
) -> None:
    """Download a corpus from Project Gutenberg, once, and print its folder."""
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TaskID

    from evo.corpora import downloads

    bars = Progress("{task.description}", BarColumn(), DownloadColumn(), console=Console(stderr=True))
    tasks: dict[str, TaskID] = {}

    def show(book: str, received: int, total: int | None) -> None:
        if book not in tasks:
            tasks[book] = bars.add_task(book)
            if sys.stderr.isatty():
                bars.start()
            else:
                say(f"Downloading {book}")
        bars.update(tasks[book], completed=received, total=total)

    try:
        folder = downloads.fetch(name, out, mirror or downloads.GUTENBERG, show)
    finally:
        if bars.live.is_started:
            bars.stop()
    corpus = downloads.CORPORA[name]
    say(f"{corpus.title}, in {', '.join(corpus.books)}. {corpus.lacks}".rstrip())
    say(f"Next: evoctl run languages --set {shlex.quote(f'task.corpus={folder}')} --out runs/{name}")
    typer.echo(folder)
