"""`evoctl stats`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ecology import InputError
from evoctl.options import Run, Source, opened
from evoctl.output import JsonFlag, print_json, print_table

if TYPE_CHECKING:
    import pyarrow as pa

    from evo.genealogy.queries import Genealogy
    from evo.genealogy.snapshot import Snapshot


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
    snapshot = genealogy.snapshot()
    table, summary = (snapshot.rows, snapshot.summary) if snapshot else genealogy.analysis()
    quantities = statistics.by_quantity(table)
    numeric = [name.removeprefix("trait_") for name in quantities if name != "risk"]
    if trait is not None and trait not in numeric:
        raise InputError(f"{trait} is not among the numeric traits: {', '.join(numeric) or 'none'}")
    if tensorboard:
        _write_scalars(genealogy, tensorboard)
    chosen = quantities.get("risk" if trait is None else f"trait_{trait}", table)
    if as_json:
        return print_json({"summary": summary, "rows": (table if trait is None else chosen).to_pylist()})
    if snapshot is None:
        return typer.echo("No individuals yet.")
    goal = genealogy.record.config.selection.goal
    if trait is None and snapshot.strategic.all():
        _print_centres(snapshot)
    elif trait is None and snapshot.record.retrained:
        print_table(["generation", goal.name], enumerate(goal.sign * snapshot.table["risk"].to_numpy()))
    elif trait is None:
        _print_generations(statistics.signed(chosen, goal.sign), f"mean {goal.name}", is_risk=True)
    else:
        _print_trait(snapshot, trait)
    return typer.echo("\n".join(["", *findings(snapshot)]))


def _write_scalars(genealogy: "Genealogy", folder: Path) -> None:
    from evo.genealogy import scalars
    from evo.runs.tracking.process import check_installed
    from evo.runs.tracking.trackers import TensorBoard, finish

    check_installed("tensorboard")
    if not len(table := genealogy.table()):
        raise InputError("the run has no individuals yet")
    board = TensorBoard(folder, genealogy.record)
    for step in scalars.steps(table, genealogy.record):
        board.log(*step)
    finish(board, genealogy)


def _print_centres(snapshot: "Snapshot") -> None:
    from evo.genealogy import statistics

    goal = snapshot.goal
    rows = statistics.signed(snapshot.statistics["risk"], goal.sign).to_pylist()
    means = goal.sign * statistics.members_means(snapshot.table, snapshot.members, "risk")
    print_table(
        ["generation", f"centre's {goal.name}", "change", "members' mean"],
        (
            [row["generation"], row["mean"], row["change"], mean]
            for row, mean in zip(rows, means, strict=True)
        ),
    )


def _print_trait(snapshot: "Snapshot", name: str) -> None:
    """A choice has shares, as a mean of its values would say little."""
    from evo.genealogy.statistics import group_means
    from evoctl.report.curves import Quantity

    column, born = f"trait_{name}", snapshot.table["generation"].to_numpy()
    trait = Quantity.of(snapshot.table, column, snapshot.record.config)
    if not trait.labels:
        title = f"{'arithmetic ' * trait.log}mean {name}"
        return _print_generations(snapshot.statistics[column], title, is_risk=False)
    shares = [group_means(1.0 * (trait.values == code), born) for code in range(len(trait.labels))]
    rows = ([g, *(f"{share:.0%}" for share in row)] for g, row in enumerate(zip(*shares, strict=True)))
    return print_table(["generation", *(f"{name} = {label}" for label in trait.labels)], rows)


def _print_generations(rows: "pa.Table", title: str, is_risk: bool) -> None:
    measured = rows["mutation"].null_count < len(rows)
    split = ["development", "mutation"] if measured and is_risk else ["transmission"]
    keys = ["price", "selection", "sd", "z", *split, "effective_size"]
    columns = rows.select(["generation", "mean", *keys]).to_pydict().values()
    print_table(["generation", title, *keys], zip(*columns, strict=True))
