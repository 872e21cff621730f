"""How answers reach a terminal or a program."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON value and nothing else.")]


def strict(value: object) -> object:
    """The value with NaN and infinity replaced by None, as JSON has neither."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return value


def print_json(value: object) -> None:
    typer.echo(json.dumps(strict(value), allow_nan=False))


def say(message: str) -> None:
    """Progress and notices go to stderr, so that stdout holds the answer alone."""
    typer.echo(message, err=True)


def shown(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns that are never cut to the terminal's width. Cells are text, not markup."""
    table = Table(box=None, pad_edge=False)
    for name in header:
        table.add_column(Text(name))
    for row in rows:
        table.add_row(*(Text(shown(cell)) for cell in row))
    Console(width=100_000).print(table)
