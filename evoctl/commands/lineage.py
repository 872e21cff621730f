"""`evoctl lineage`: where an individual came from, and what became of it."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ecology.writing import write_whole
from evo.genealogy.formats import Format
from evoctl.options import Individual, Run, Source, opened
from evoctl.output import JsonFlag, print_json, print_table, say, shown

if TYPE_CHECKING:
    from evo.genealogy.queries import Genealogy
    from evo.population.selection import Goal

app = typer.Typer(help="Ask where an individual came from, and what became of it.", no_args_is_help=True)

Row = dict[str, Any]
_METRICS_IN_A_TABLE = 6


@app.command()
def best(run: Run, redis: Source = None, as_json: JsonFlag = False) -> None:
    """The individual with the lowest risk in the run."""
    _print_row(opened(run, redis).best(), as_json, "No individuals yet.")


@app.command("list")
def list_individuals(
    run: Run,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="CONDITION", help="Such as 'generation>=10', 'lr<0.01' or 'optimizer=adam'."),
    ] = None,
    sort: Annotated[str, typer.Option(metavar="COLUMN", help="A column, a trait or a metric.")] = "risk",
    descending: Annotated[bool, typer.Option("--descending", help="Highest first.")] = False,
    top: Annotated[int, typer.Option(min=0, metavar="N", help="How many; 0 is all.")] = 20,
    redis: Source = None,
    as_json: JsonFlag = False,
) -> None:
    """The best individuals, or those who meet conditions, in any order."""
    from evo.genealogy.filters import column_of, named_in

    genealogy = opened(run, redis)
    table = genealogy.individuals(where or (), sort=sort, descending=descending)
    named = [*(named_in(table, one) for one in where or ()), column_of(table, sort)] if len(table) else []
    _print_rows(table.slice(0, top or None).to_pylist(), as_json, named)
    if 0 < top < len(table):
        say(f"These are the first {top:,} of {len(table):,}; --top 0 gives all.")
    if not as_json and len(table) and column_of(table, sort).startswith(("risk", "metric_")):
        record, generations = genealogy.record, set(table["generation"][: top or None].to_pylist())
        if any(map(record.has_members_at, generations)):
            say("An evolution strategy's centres come first. Its members follow, and are never the best.")
        if record.config.evaluation.opponents and len(generations) > 1:
            say("Each generation played against itself, so risks compare only within one.")


@app.command()
def show(run: Run, individual: Individual = "best", redis: Source = None, as_json: JsonFlag = False) -> None:
    """One individual, with all its traits and metrics."""
    _print_row(opened(run, redis).individual(individual), as_json, "")


@app.command()
def ancestors(
    run: Run,
    individual: Individual = "best",
    donors: Annotated[bool, typer.Option("--donors", help="Also its donors, and all behind them.")] = False,
    redis: Source = None,
    as_json: JsonFlag = False,
) -> None:
    """From an individual back to its founder: the schedule by which it was trained."""
    from evoctl.report.standing import copies_in

    genealogy = opened(run, redis)
    rows = genealogy.ancestor_table(individual, donors=donors)
    _print_rows(rows.to_pylist(), as_json)
    if not (as_json or donors):
        for sentence in copies_in(rows.sort_by("id"), f"Individual {rows['id'][0]}"):
            say(sentence)


@app.command()
def front(run: Run, redis: Source = None, as_json: JsonFlag = False) -> None:
    """The models that no other dominates on selection.objectives. --json has their copies too."""
    from evoctl.report.findings import findings

    snapshot = opened(run, redis).snapshot()
    if snapshot is None or as_json:
        return _print_rows(snapshot.front_rows.to_pylist() if snapshot else [], as_json)
    _print_rows(snapshot.front.to_pylist(), as_json, [f"metric_{name}" for name in snapshot.objectives])
    for sentence in findings(snapshot, ["front"]):
        say(sentence)
    return None


@app.command()
def descendants(
    run: Run, individual: Individual = "best", redis: Source = None, as_json: JsonFlag = False
) -> None:
    """An individual's children, their children, and so on."""
    _print_rows(opened(run, redis).descendants(individual), as_json)


@app.command()
def mrca(
    run: Run,
    individuals: Annotated[
        list[str] | None, typer.Argument(metavar="[ID]...", help="Default: the last generation.")
    ] = None,
    redis: Source = None,
    as_json: JsonFlag = False,
) -> None:
    """The most recent common ancestor."""
    genealogy = opened(run, redis)
    _print_row(genealogy.mrca(individuals or None), as_json, "No common ancestor yet.")
    _note_strategy(genealogy)


@app.command()
def founders(run: Run, redis: Source = None, as_json: JsonFlag = False) -> None:
    """Each founder's share of each generation, and the generation in which one took over."""
    genealogy = opened(run, redis)
    # In this order, a fixation is among the shares even if the run goes on meanwhile.
    fixation, shares = genealogy.fixation(), genealogy.founder_shares().to_pylist()
    if as_json:
        return print_json({"fixation": fixation, "shares": shares})
    _note_strategy(genealogy)
    generations = defaultdict(list)
    for row in sorted(shares, key=lambda row: (row["generation"], -row["share"])):
        if fixation is None or row["generation"] <= fixation:
            generations[row["generation"]].append(f"{row['founder']}: {100 * row['share']:.3g}%")
    rows = [(number, len(all_), ", ".join(all_[:6])) for number, all_ in generations.items()]
    print_table(["generation", "founders", "largest shares"], rows)
    if fixation is None:
        return typer.echo("No founder has taken over yet.")
    return typer.echo(f"Since generation {fixation}, everyone descends from founder {shares[-1]['founder']}.")


@app.command()
def tree(run: Run, redis: Source = None, as_json: JsonFlag = False) -> None:
    """The ancestry of the last generation. The drawing folds unbranched stretches."""
    genealogy = opened(run, redis)
    rows = genealogy.tree(fold=not as_json).to_pylist()
    if as_json:
        return print_json(rows)
    winner = genealogy.best()
    if winner is None:
        return typer.echo("No individuals yet.")
    goal = genealogy.record.config.selection.goal
    typer.echo("\n".join(_drawn(rows, winner["id"], goal)))
    return typer.echo(f"Best: {_described(winner, goal)}")


@app.command()
def export(
    run: Run,
    format: Annotated[Format, typer.Option()],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: standard output.")] = None,
    everyone: Annotated[bool, typer.Option("--all", help="Everyone, also the lines that died out.")] = False,
    fold: Annotated[
        bool, typer.Option("--fold", help="Only founders, branch points, tips and the best.")
    ] = False,
    redis: Source = None,
) -> None:
    """Write the ancestry of the last generation and of the best individual, for another tool."""
    from evo.runs.status import check_outside_runs

    if out:
        check_outside_runs(out)
    pieces = (piece.encode() for piece in opened(run, redis).exported(format, everyone=everyone, fold=fold))
    if out:
        write_whole(out, pieces)
    else:
        sys.stdout.buffer.writelines(pieces)


def _note_strategy(genealogy: "Genealogy") -> None:
    if genealogy.record.has_members_at(max(genealogy.size()[0] - 2, 0)):
        say("In an evolution strategy all descend from the last centre, so this says nothing of selection.")


def _print_row(row: Row | None, as_json: bool, absent: str) -> None:
    if as_json:
        print_json(row)
    elif row is None:
        typer.echo(absent)
    else:
        values = {key: " ".join(map(shown, v)) if isinstance(v, list) else v for key, v in row.items()}
        first, *rest = [
            (key, value)
            for key, value in values.items()
            if key != "time_committed" and (value or key != "error")
        ]
        print_table([first[0], str(first[1])], rest)


def _print_rows(rows: Sequence[Row], as_json: bool, also: Sequence[str] = ()) -> None:
    if as_json:
        return print_json(rows)
    if not rows:
        return typer.echo("None.")
    traits, metrics = ([key for key in rows[0] if key.startswith(kind)] for kind in ("trait_", "metric_"))
    extra = [key for key in ("donor_ids", "island", "era") if key in rows[0]]
    keys = ["id", "generation", "parent_id", *extra, "risk", "fitness", *traits]
    errors = ["error"] if any(row.get("error") for row in rows) else []
    keys = list(dict.fromkeys([*keys, *metrics[:_METRICS_IN_A_TABLE], *also, *errors]))
    print_table(keys, ([row[key] for key in keys] for row in rows))
    if len(metrics) > _METRICS_IN_A_TABLE:
        typer.echo(f"--json has all {len(metrics)} metrics.")
    return None


def _described(row: Row, goal: "Goal") -> str:
    traits = (
        f"{key.removeprefix('trait_')} {shown(v)}" for key, v in row.items() if key.startswith("trait_")
    )
    return "  ".join(
        [
            str(row["id"]),
            f"generation {row['generation']}",
            f"{goal.name} {shown(goal.sign * row['risk'])}",
            *traits,
        ]
    )


def _drawn(rows: Sequence[Row], winner: int, goal: "Goal") -> Iterator[str]:
    children = defaultdict(list)
    for row in rows:
        children[row["parent_id"]].append(row)
    pending = [(founder, "", "") for founder in reversed(children[None])]
    while pending:
        row, lead, indent = pending.pop()
        yield f"{lead}{_described(row, goal)}{'  (best)' if row['id'] == winner else ''}"
        for index, child in enumerate(reversed(children[row["id"]])):
            corner, rail = ("├─", "│  ") if index else ("└─", "   ")
            folded = child["generation"] - row["generation"] - 1
            pending.append((child, f"{indent}{corner}{f'({folded})─' if folded else ''} ", indent + rail))
