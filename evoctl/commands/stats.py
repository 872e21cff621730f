"""`evoctl stats` and `evoctl runs`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ecology import InputError
from evoctl.options import Redis, Run, Source, opened
from evoctl.output import JsonFlag, print_json, print_table

if TYPE_CHECKING:
    import pyarrow as pa

    from evo.genealogy.queries import Genealogy

app = typer.Typer()


@app.command()
def stats(
    run: Run,
    trait: Annotated[
        str | None, typer.Option(metavar="NAME", help="Show this trait in place of the risk.")
    ] = None,
    tensorboard: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Also write TensorBoard scalars there.")
    ] = None,
    redis: Source = None,
    as_json: JsonFlag = False,
) -> None:
    """What selection did in each generation, and whether it moved each trait more than drift would."""
    from evo.genealogy import statistics
    from evoctl.report.findings import findings

    genealogy = opened(run, redis)
    table, summary = genealogy.analysis()
    quantities = statistics.by_quantity(table)
    numeric = [name.removeprefix("trait_") for name in quantities if name != "risk"]
    if trait is not None and trait not in numeric:
        raise InputError(f"{trait} is not among the numeric traits: {', '.join(numeric) or 'none'}")
    if tensorboard:
        _write_scalars(genealogy, tensorboard)
    chosen = quantities.get("risk" if trait is None else f"trait_{trait}", table)
    if as_json:
        return print_json({"summary": summary, "rows": (table if trait is None else chosen).to_pylist()})
    if not len(table):
        return typer.echo("No individuals yet.")
    _print_generations(chosen, "risk" if trait is None else trait)
    return typer.echo("\n".join(["", *findings(summary)]))


@app.command()
def runs(redis: Redis = None, as_json: JsonFlag = False) -> None:
    """List the runs that a Redis server holds."""
    from evo.genealogy.queries import list_runs

    if not redis:
        raise InputError("`evoctl runs` needs --redis URL, or EVO_REDIS_URL")
    held = list_runs(redis)
    keys = ["name", "id", "state", "generation", "generations", "population", "organism"]
    if as_json:
        print_json(held)
    else:
        print_table(keys, ([status[key] for key in keys] for status in held))


def _write_scalars(genealogy: "Genealogy", folder: Path) -> None:
    from evo.genealogy import scalars
    from evo.runs.tracking.process import check_installed
    from evo.runs.tracking.trackers import TensorBoard

    check_installed("tensorboard")
    if not len(table := genealogy.table()):
        raise InputError("the run has no individuals yet")
    board = TensorBoard(folder, genealogy.record)
    for step in scalars.steps(table, genealogy.record):
        board.log(*step)
    board.finish(genealogy.status()["state"], genealogy.best())


def _print_generations(rows: "pa.Table", name: str) -> None:
    measured = rows["mutation"].null_count < len(rows)
    split = ["development", "mutation"] if measured and name == "risk" else ["transmission"]
    keys = ["price", "selection", "sd", "z", *split, "effective_size"]
    columns = rows.select(["generation", "mean", *keys]).to_pydict().values()
    print_table(["generation", f"mean {name}", *keys], zip(*columns, strict=True))
