"""`evoctl export` and `evoctl sample`: using an individual's model."""

from pathlib import Path
from typing import Annotated

import typer

from evoctl.options import Individual, RunArgument
from evoctl.output import JsonFlag, print_json, say

app = typer.Typer()


@app.command()
def export(
    run: RunArgument,
    individual: Individual,
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="A new or empty folder. Default: NAME-ID.")
    ] = None,
) -> None:
    """Write an individual's weights, with what is needed to load them."""
    from evo.genealogy.queries import open_genealogy

    found = open_genealogy(run).individual(individual)["id"]
    out = out or Path(f"{run.resolve().name}-{found}")
    from evo.runs import models

    models.export(run, found, out)
    say(f"Individual {found} is in {out}.")


@app.command()
def sample(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, or one from `evoctl export`.")],
    individual: Individual = "best",
    prompt: Annotated[str, typer.Option(help="The text to continue.")] = "",
    tokens: Annotated[int, typer.Option(min=0, max=1_000_000, help="The most new tokens.")] = 200,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 0.8,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1)] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Generate text with an individual's model."""
    from evo.runs import models

    text = models.sample(run, individual, prompt, tokens, temperature, seed)
    if as_json:
        print_json({"text": text})
    else:
        typer.echo(text)
