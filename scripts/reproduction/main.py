"""The command: make every experiment's runs, evolve them side by side, and write the table and figures."""

import os
import sys
import time
from pathlib import Path
from typing import Annotated

import typer
from matplotlib.figure import Figure

import evo
from evo.studies.runner import RunResult
from evoctl.interruption import stopping_on_signals
from evoctl.launch import Launch
from evoctl.output import say
from evoctl.report.style import styled
from reproduction import table
from reproduction.brackets import BalanceChecking, CodeValidation
from reproduction.exact import Identities, MergePath
from reproduction.experiment import Experiment, Setup
from reproduction.predictions import (
    ExcessSelection,
    Experts,
    FrequencyDependence,
    NicheConstruction,
    RedQueen,
    Shortcuts,
)
from reproduction.prose import OffEcology, Static, WrightFisher
from reproduction.timing import Costs

# The longest runs start first, so that no core is left alone with one at the end.
EXPERIMENTS = (CodeValidation, WrightFisher, BalanceChecking, OffEcology, Static, MergePath, Identities)
PREDICTIONS = (Experts, NicheConstruction, RedQueen, Shortcuts, FrequencyDependence, ExcessSelection)
_CREATION, _ANALYSIS = "creation", "analysis"

Corpus = Annotated[Path | None, typer.Option(metavar="FOLDER", exists=True, rich_help_panel="Single corpora")]


def reproduce(
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="The same command goes on with what it holds.")],
    corpora: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER",
            exists=True,
            file_okay=False,
            help="Holds the corpora below, as folders of those names.",
        ),
    ] = None,
    alice: Corpus = None,
    commedia: Corpus = None,
    manifesto: Corpus = None,
    voynich: Corpus = None,
    lisp: Corpus = None,
    only: Annotated[
        str | None, typer.Option(metavar="LETTERS", help="As in DFG. Default: A to G, if they have corpora.")
    ] = None,
    paper_seeds: Annotated[
        bool, typer.Option("--paper-seeds", help="F and G on one seed without controls, as in the paper.")
    ] = False,
    jobs: Annotated[int | None, typer.Option(min=1, help="Runs at once. Default: one per core.")] = None,
    scale: Annotated[
        float, typer.Option(min=0, max=1, help="A share of the steps and generations, for a trial.")
    ] = 1.0,
) -> None:
    """Run the paper's experiments A to G, or its predictions H to M, and write a table with figures."""
    started = time.monotonic()
    named = {"alice": alice, "commedia": commedia, "manifesto": manifesto, "voynich": voynich, "lisp": lisp}
    found = {name: corpora / name for name in named if corpora and (corpora / name).exists()}
    found |= {name: folder for name, folder in named.items() if folder}
    experiments = _chosen(Setup(out, found, paper_seeds, scale), only)
    costs = {experiment.letter: Costs(experiment.folder) for experiment in experiments}

    def count(ended: RunResult) -> None:
        costs[runs[ended.run]].add(_part(ended.run), ended.seconds, ended.cpu_seconds)

    with stopping_on_signals():
        runs = _created(experiments, costs)
        Launch(workers=0, jobs=jobs or _cores()).finish_all(list(runs), count)
        by_letter = sorted(experiments, key=lambda experiment: experiment.letter)
        rows = [_measured(experiment, runs, costs[experiment.letter]) for experiment in by_letter]
        text = table.markdown(rows, scale)
        (out / "results.md").write_text(text, encoding="utf-8")
    typer.echo(text)
    say(f"Wrote {out / 'results.md'} and its figures. This sitting took {time.monotonic() - started:.0f} s.")


def _chosen(setup: Setup, only: str | None) -> list[Experiment]:
    kinds = (*EXPERIMENTS, *PREDICTIONS)
    letters = {kind.letter for kind in kinds}
    asked = {kind.letter for kind in EXPERIMENTS} if only is None else set(only.upper()) - set(", ")
    if not asked or asked - letters:
        raise evo.InputError(f"--only takes letters from A to M, not {only!r}")
    chosen = []
    for kind in (kind for kind in kinds if kind.letter in asked):
        if not (missing := [name for name in kind.needs if name not in setup.corpora]):
            chosen.append(kind(setup))
        elif only is None:
            say(f"Leaving out {kind.letter}, which needs --{missing[0]}.")
        else:
            raise evo.InputError(f"{kind.letter} needs --{missing[0]}, or a folder of that name in --corpora")
    return chosen


def _created(experiments: list[Experiment], costs: dict[str, Costs]) -> dict[Path, str]:
    """Every run, with its experiment's letter."""
    runs = {}
    for experiment in experiments:
        say(f"Preparing {experiment.letter}: {experiment.title}")
        with costs[experiment.letter].repeated(_CREATION):
            runs |= dict.fromkeys(experiment.create(), experiment.letter)
    return runs


def _measured(experiment: Experiment, runs: dict[Path, str], costs: Costs) -> table.Row:
    say(f"Measuring {experiment.letter}: {experiment.title}")
    with costs.repeated(_ANALYSIS), styled():
        figure = Figure(figsize=(9, 3), layout="constrained")
        findings = experiment.findings(figure)
        experiment.setup.out.mkdir(parents=True, exist_ok=True)
        figure.savefig(experiment.setup.out / f"{experiment.letter}.png", dpi=110)
    own = [_part(run) for run, letter in runs.items() if letter == experiment.letter]
    return table.Row(experiment, findings, len(own), *costs.total([_CREATION, *own, _ANALYSIS]))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _part(run: Path) -> str:
    return "/".join(run.parts[-2:])


def main() -> None:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(reproduce)
    try:
        app()
    except (evo.InputError, evo.RunFailed, OSError) as error:
        say(f"Error: {error}")
        sys.exit(1 if isinstance(error, evo.RunFailed) else 2)
