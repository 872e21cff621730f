"""`evoctl ecology`: `build`, and a command for each query, made from that query's own arguments."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

import ecology
from ecology import InputError, format_partition, parse_partition
from ecology.documents import from_document
from ecology.files import TABLES, check_writable, load_decoder
from ecology.queries import QUERIES
from ecology.queries.base import Answer, Query
from ecology.sampling import noise_floor
from evoctl.options import declare_parameters
from evoctl.output import JsonFlag, print_json, print_table, say, shown

app = typer.Typer(help="Build a finite ecology, and ask exact questions about it.", no_args_is_help=True)

File = Annotated[Path, typer.Argument(metavar="FILE", help="An ecology: JSON, CSV or Parquet.")]
Encoding = Annotated[str | None, typer.Option(help="That of a CSV table; detected by default.")]
Out = Annotated[Path | None, typer.Option(help="Write the ecology to this JSON, CSV or Parquet file.")]


@app.command()
def build(
    corpus: Annotated[Path, typer.Argument(help="A folder with a text file or a subfolder for each world.")],
    out: Annotated[Path, typer.Option(help="The JSON, CSV or Parquet file to write.")],
    seed: Annotated[int, typer.Option(min=0, help="The seed of the held-out split.")] = 0,
    encoding: Annotated[str | None, typer.Option(help="The texts' encoding; detected by default.")] = None,
    worlds: Annotated[str | None, typer.Option(help="Only these worlds, such as en,fr.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Count the empirical ecology of a corpus."""
    from evo.corpora.empirical import corpus_ecology

    check_writable(out)
    chosen = None if worlds is None else [world for cell in parse_partition(worlds) for world in cell]
    built = corpus_ecology(corpus, seed=seed, encoding=encoding, worlds=chosen)
    _save(built, out)
    noise = noise_floor(built)
    say(f"Sampling alone gives two samples of one world a JS of about {noise:.2g}.")
    if as_json:
        print_json({"file": str(out), "worlds": built.worlds, "floor": built.floor, "noise": noise})


def _save(made: ecology.Ecology, out: Path) -> None:
    ecology.save(made, out)
    say("Wrote {}: {} worlds, {} contexts, {} tokens.".format(out, *made.probs.shape))


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"{text!r} is not a list of numbers such as 0.25,0.75.") from None


# How each argument is typed. One that is not here is a number.
TYPES: dict[str, Any] = {
    **dict.fromkeys(("worlds", "prior", "context_weights", "partition", "measure"), str),
    **dict.fromkeys(("between", "partitions"), list[str]),
    **dict.fromkeys(("other", "decoder"), Path),
    **dict.fromkeys(("resamples", "seed", "k"), int),
}
READERS: dict[str, Callable[[Any], object]] = {
    "prior": _numbers,
    "context_weights": _numbers,
    "decoder": load_decoder,
}
POSITIONAL = {"between": "A B...", "other": "OTHER"}


def _parameter(name: str, annotation: object, default: object = inspect.Parameter.empty) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def _from_field(name: str, field: FieldInfo) -> inspect.Parameter:
    kind = TYPES.get(name, float)
    if name in POSITIONAL:
        return _parameter(
            name, Annotated[kind, typer.Argument(metavar=POSITIONAL[name], help=field.description)]
        )
    option = typer.Option(f"--{name.replace('_', '-')}", help=field.description)
    if field.is_required():
        return _parameter(name, Annotated[kind, option])
    return _parameter(name, Annotated[kind | None, option], field.default)


def _add_command(kind: type[Query]) -> None:
    def command(
        *, file: Path, as_json: bool, encoding: str | None, out: Path | None = None, **given: Any
    ) -> None:
        asked = ecology.load(file, encoding)
        readers = READERS | {
            "other": lambda path: ecology.load(path, encoding if path.suffix.lower() in TABLES else None)
        }
        arguments = {
            key: readers[key](value) if key in readers else value
            for key, value in given.items()
            if value is not None
        }
        answer = ecology.query(asked, kind.name, **arguments)
        if out is not None:
            _save(from_document(answer), out)
        if as_json or (kind.name == "mixture" and out is None):
            print_json(answer)
        elif out is None:
            _print(answer)

    fields = sorted(kind.model_fields.items(), key=lambda item: item[0] in Query.model_fields)
    parameters = [
        _parameter("file", File),
        *(_from_field(name, field) for name, field in fields),
        *([_parameter("out", Out, None)] if kind.name == "mixture" else []),
        _parameter("encoding", Encoding, None),
        _parameter("as_json", JsonFlag, False),
    ]
    declare_parameters(command, parameters)
    app.command(kind.name, help=inspect.getdoc(kind))(command)


for _kind in QUERIES.values():
    _add_command(_kind)


def _print(answer: Answer) -> None:
    """A line for each single value, and then the tables."""
    tables = {key: table for key in answer if (table := _table(key, answer))}
    width = max(map(len, answer))
    for key, value in answer.items():
        if key not in tables:
            typer.echo(f"{key:<{width}}  {_text(value)}")
    for key, (header, rows) in tables.items():
        typer.echo(f"\n{key}")
        print_table([_text(title) for title in header], [[_text(cell) for cell in row] for row in rows])


def _table(key: str, answer: Answer) -> tuple[list[str], list[list[Any]]] | None:
    value = answer[key]
    if key in ("distances", "kernel", "embedding"):
        columns = [f"axis {i + 1}" for i in range(answer["rank"])] if key == "embedding" else answer["worlds"]
        return ["world", *columns], [
            [world, *row] for world, row in zip(answer["worlds"], value, strict=True)
        ]
    if key == "decoder":
        return ["cell", "context", *answer["tokens"]], [
            [cell, context, *row]
            for cell, rows in zip(answer["partition"], value, strict=True)
            for context, row in zip(answer["contexts"], rows, strict=True)
        ]
    if key in ("by_context", "neighbours"):
        header = ["context", "nats"] if key == "by_context" else ["world", "nearest"]
        return header, [list(item) for item in value.items()]
    if key in ("steps", "points", "pairs") and value:
        return list(value[0]), [list(row.values()) for row in value]
    return None


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return "  ".join(f"{key} {_text(item)}" for key, item in value.items())
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, str):
        # A token can be white space, and a name can hold a terminal's control codes.
        return value if value.isprintable() and value.strip() else repr(value)
    if not isinstance(value, list):
        return shown(value)
    if not value:
        return "none"
    if isinstance(value[0], list | str):
        return _text(format_partition(value if isinstance(value[0], list) else [value]))
    return "  ".join(map(shown, value))
