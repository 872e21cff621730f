"""Options that several commands share."""

import inspect
import os
import tomllib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from ecology import InputError
from evo.locations import located

if TYPE_CHECKING:
    from evo.genealogy.queries import Genealogy

Parsed = TypeVar("Parsed")


class BadOption(Exception):
    """Typer would catch an InputError, which is a ValueError, and quote the value with it."""


def parser(parse: Callable[[str], Parsed]) -> Callable[[str], Parsed]:
    """For an option whose refusal is the usual one line."""

    def value(given: str) -> Parsed:
        try:
            return parse(given)
        except InputError as error:
            raise BadOption(str(error)) from None

    return value


location = parser(located)
ConfigArgument = Annotated[str, typer.Argument(metavar="CONFIG", help="A TOML file or a preset's name.")]
RunArgument = Annotated[
    Any, typer.Argument(metavar="RUN", parser=location, help="A run's folder or address.")
]
Out = Annotated[
    Any,
    typer.Option(
        "--out",
        metavar="FOLDER",
        parser=location,
        help="A new or empty folder, or an address in s3://, gs:// or az://.",
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Change one setting, as in --set evaluation.sequences=50."
    ),
]
Redis = Annotated[
    str | None,
    typer.Option(metavar="URL", envvar="EVO_REDIS_URL", help="The Redis server for the genealogy."),
]
Run = Annotated[
    str, typer.Argument(metavar="RUN", help="A run's folder or address; with --redis, its name or id.")
]
Individual = Annotated[str, typer.Argument(metavar="ID", help="An individual's id, or `best`.")]
Replay = Annotated[
    bool, typer.Option("--replay", help="Make weights that were not kept again, from a stored ancestor.")
]
Source = Annotated[
    str | None,
    typer.Option(
        "--redis", metavar="URL", help="Read from Redis. Default: EVO_REDIS_URL, unless RUN is a folder."
    ),
]


def opened(run: str, redis: str | None) -> "Genealogy":
    from evo.genealogy.queries import open_genealogy
    from evo.runs.status import is_run

    return open_genealogy(run, redis or (None if is_run(run) else os.environ.get("EVO_REDIS_URL")))


def parsed_overrides(assignments: list[str] | None) -> dict[str, Any]:
    """Dotted keys and their values, from `--set` options."""
    overrides = {}
    for assignment in assignments or ():
        key, equals, value = assignment.partition("=")
        if not (key.strip() and equals):
            raise InputError(f"--set takes KEY=VALUE, not {assignment!r}")
        overrides[key.strip()] = parsed_value(value)
    return overrides


def parsed_value(text: str) -> Any:
    """A value as TOML writes it. Anything else is text, so that a path or a name needs no quotes."""
    if text.strip() == "null":  # TOML has no way to unset a key.
        return None
    from evo.runs.config_files import parsed

    try:
        value = parsed(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text
    return text if hasattr(value, "isoformat") else value  # No setting is a date, but a folder may be.


def declare_parameters(command: Callable[..., None], parameters: Sequence[inspect.Parameter]) -> None:
    """Have Typer, which reads a command's signature, see these parameters in place of its own."""
    vars(command)["__signature__"] = inspect.Signature(parameters)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
