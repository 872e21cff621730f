"""The commands that evolve a population: run, resume and fork."""

from typing import Annotated, Any

import typer

import evo
from ecology import InputError
from evo.errors import warn
from evo.locations import Location
from evoctl.interruption import stopping_on_signals
from evoctl.launch import Launch, for_one_run
from evoctl.options import ConfigArgument, Out, Overrides, Replay, RunArgument, parsed_overrides
from evoctl.output import say


@for_one_run
def run(
    launch: Launch,
    config: ConfigArgument,
    out: Out,
    overrides: Overrides = None,
    or_resume: Annotated[
        bool, typer.Option("--or-resume", help="If --out holds a run with this config, go on with it.")
    ] = False,
) -> None:
    """Start a run."""
    settings = parsed_overrides(overrides)
    launch.start(out, lambda: evo.create(config, out, overrides=settings, exist_ok=or_resume))


@for_one_run
def resume(
    launch: Launch,
    run: RunArgument,
    generations: Annotated[int | None, typer.Option(min=0, help="A new total, to extend the run.")] = None,
    overrides: Overrides = None,
    update_code: Annotated[
        bool, typer.Option("--update-code", help="Take the organism's code anew from where it came from.")
    ] = False,
) -> None:
    """Go on with a run from its last committed generation, perhaps with other settings or code."""
    settings = parsed_overrides(overrides)
    with stopping_on_signals():
        if settings or update_code:
            if generations is not None and settings.setdefault("generations", generations) != generations:
                raise InputError("--generations and --set generations give different totals")
            _amend(run, settings, update_code)
        launch.resume(run, generations)


@for_one_run
def fork(
    launch: Launch,
    run: RunArgument,
    at: Annotated[int, typer.Option(min=0, metavar="GENERATION", help="The last generation in common.")],
    out: Out,
    overrides: Overrides = None,
    replay: Replay = False,
) -> None:
    """Start a new run from a generation of another, perhaps with other settings."""
    settings = parsed_overrides(overrides)
    launch.start(out, lambda: evo.fork(run, at, out, overrides=settings, replay=replay))


def _amend(run: Location, settings: dict[str, Any], update_code: bool) -> None:
    from evo.runs.status import RunView, described_change

    genealogy = evo.open_genealogy(run)
    before = len(genealogy.record.changes_made())
    evo.amend(run, overrides=settings, update_code=update_code)
    for change in genealogy.record.changes_made()[before:]:
        say(f"{described_change(change)}.")
        if RunView(run).loop_state().complete:
            warn("the run has no generation left to make, so the change has no effect until it is extended")
