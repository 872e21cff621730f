"""The commands that evolve a population: run, resume and fork."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

import evo
from ecology import InputError
from evoctl.interruption import orderly
from evoctl.newborn import Newborn
from evoctl.options import (
    Address,
    ConfigArgument,
    Out,
    Overrides,
    Redis,
    RunArgument,
    Workers,
    parsed_overrides,
)
from evoctl.output import say

app = typer.Typer()
Detach = Annotated[bool, typer.Option("--detach", help="Return at once, and let the run go on.")]


@app.command()
def run(
    config: ConfigArgument,
    out: Out,
    overrides: Overrides = None,
    or_resume: Annotated[
        bool, typer.Option("--or-resume", help="If --out holds a run with this config, go on with it.")
    ] = False,
    workers: Workers = None,
    address: Address = None,
    redis: Redis = None,
    detach: Detach = False,
) -> None:
    """Start a run."""
    settings = parsed_overrides(overrides)
    launch = _Launch(workers, address, redis, detach)
    launch.begin(out, lambda: evo.create(config, out, overrides=settings, exist_ok=or_resume))


@app.command()
def resume(
    run: RunArgument,
    generations: Annotated[int | None, typer.Option(min=0, help="A new total, to extend the run.")] = None,
    workers: Workers = None,
    address: Address = None,
    redis: Redis = None,
    detach: Detach = False,
) -> None:
    """Go on with a run from its last committed generation."""
    with orderly():
        _Launch(workers, address, redis, detach).go_on(run, generations)


@app.command()
def fork(
    run: RunArgument,
    at: Annotated[int, typer.Option(min=0, metavar="GENERATION", help="The last generation in common.")],
    out: Out,
    overrides: Overrides = None,
    workers: Workers = None,
    address: Address = None,
    redis: Redis = None,
    detach: Detach = False,
) -> None:
    """Start a new run from a generation of another, perhaps with other settings."""
    settings = parsed_overrides(overrides)
    _Launch(workers, address, redis, detach).begin(out, lambda: evo.fork(run, at, out, overrides=settings))


@dataclass(frozen=True)
class _Launch:
    workers: int | None
    address: str | None
    redis: str | None
    detach: bool

    def __post_init__(self) -> None:
        if self.workers == 0 and self.address:
            raise InputError("--workers 0 runs without Ray, so it cannot have an --address")

    def begin(self, out: Path, create: Callable[[], Path]) -> None:
        """Make a run and evolve it. One that is refused before it has begun leaves no folder."""
        with orderly(), Newborn() as newborn:
            newborn.expect(out)
            create()
            self.go_on(out)

    def go_on(self, path: Path, generations: int | None = None) -> None:
        from evo.storage.folder import RunFolder
        from evoctl.progress import following
        from evoctl.summary import closing_summary

        run = RunFolder(path)
        if self.detach:
            from evoctl.detaching import detach

            options = {"--workers": self.workers, "--generations": generations}
            given = [f"{flag}={value}" for flag, value in options.items() if value is not None]
            driver = detach(
                run, ["resume", str(run.path), *given], self.address, self.redis, self.workers != 0
            )
            typed = shlex.quote(str(path))
            say(
                f"{path} goes on in {driver}.\nNext:\n  evoctl status {typed} --follow\n  evoctl stop {typed}"
            )
            return
        try:
            with following(run, run.config.generations if generations is None else generations):
                state = self._evolve(path, generations)
        except KeyboardInterrupt:
            say(closing_summary(path, "stopped", None))
            raise
        say(closing_summary(path, state, _report(path) if state == "finished" else None))

    def _evolve(self, path: Path, generations: int | None) -> str:
        if self.workers == 0:
            return evo.evolve(path, generations=generations, redis=self.redis)
        import actors

        return actors.evolve(
            path, workers=self.workers, address=self.address, generations=generations, redis=self.redis
        )


def _report(path: Path) -> Path | None:
    from evoctl.report import write_report

    try:
        return write_report(path)
    except (InputError, OSError) as error:  # The run is whole without it.
        say(f"The report was not written: {error}")
        return None
