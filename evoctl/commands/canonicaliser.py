"""`evoctl canonicaliser`: its corpus, what its task needs, and what a trained one keeps."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import ecology
from evo.locations import located
from evoctl.options import ConfigArgument, Overrides, parsed_overrides
from evoctl.output import JsonFlag, print_json, print_table, say

app = typer.Typer(
    help="Study the canonicaliser: its corpus, its task and its bottleneck.", no_args_is_help=True
)

Seed = Annotated[int, typer.Option(min=0, help="The seed of the sentences that are drawn.")]


class GrammarChoice(StrEnum):
    events = "events"
    sums = "sums"


class TargetChoice(StrEnum):
    canonical = "canonical"
    surface = "surface"


GrammarOption = Annotated[GrammarChoice, typer.Option(help="As task.grammar.")]


@app.command()
def corpus(config: ConfigArgument, overrides: Overrides = None, as_json: JsonFlag = False) -> None:
    """Generate the corpus of a config, and count what it holds."""
    from evo.runs.definition import load_definition
    from evo.settings import flattened
    from evo.studies.canonicaliser import corpus_statistics

    statistics = corpus_statistics(load_definition(config, parsed_overrides(overrides)).config, config)
    if as_json:
        print_json(statistics)
    else:
        print_table(["statistic", "value"], flattened(statistics).items())


@app.command("ecology")
def write_ecology(
    factor: Annotated[str, typer.Argument(help="A factor, as `excess` lists them.")],
    out: Annotated[Path, typer.Option(help="The JSON, CSV or Parquet file to write.")],
    grammar: GrammarOption = GrammarChoice.events,
    target: Annotated[TargetChoice, typer.Option(help="As task.target.")] = TargetChoice.canonical,
    seed: Seed = 0,
) -> None:
    """Write the ecology of two values of a factor, for `evoctl ecology` and `evoctl serve`."""
    from evo.organisms.canonicaliser.corpus import grammar_named
    from evo.organisms.canonicaliser.necessity import factor_ecology

    worlds = factor_ecology(grammar_named(grammar.value), factor, target.value, seed)
    ecology.save(worlds, out)
    say(f"Wrote {out}, with the worlds {' and '.join(worlds.worlds)}.")


@app.command()
def excess(grammar: GrammarOption = GrammarChoice.events, seed: Seed = 0, as_json: JsonFlag = False) -> None:
    """The exact excess of merging two values of each factor, in nats, under each target."""
    from evo.organisms.canonicaliser.corpus import grammar_named
    from evo.organisms.canonicaliser.necessity import excesses

    chosen = grammar_named(grammar.value)
    found = excesses(chosen, seed)
    if as_json:
        print_json(found)
        return
    rows = [
        (name, factor.kind, ", ".join(factor.worlds), *found[name].values())
        for name, factor in chosen.factors.items()
    ]
    print_table(["factor", "kind", "worlds", "canonical", "surface"], rows)


@app.command()
def measure(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="One run, or several seeds of one task.")
    ],
    sentences: Annotated[
        int, typer.Option(min=200, max=200_000, help="Sentences for a probe to learn from.")
    ] = 10_000,
    seed: Seed = 0,
    as_json: JsonFlag = False,
) -> None:
    """Score, certify and probe each run's best individual, beside its untrained copy and the exact excess."""
    from evo.studies import canonicaliser

    found = canonicaliser.measure([*map(located, runs)], sentences, seed, say)
    if as_json:
        print_json(found)
        return
    trained, untrained = found["spread"]["trained"], found["spread"]["untrained"]
    metrics = [(name, _cell(v), _cell(untrained["metrics"][name])) for name, v in trained["metrics"].items()]
    print_table(["metric", "trained", "untrained"], metrics)
    typer.echo()
    kinds = list(next(iter(trained["pairs"].values())))
    print_table(
        ["pairs that vary", *kinds, *(f"untrained {kind}" for kind in kinds)],
        [
            (name, *(_cell(model["pairs"][name][kind]) for model in (trained, untrained) for kind in kinds))
            for name in trained["pairs"]
        ],
    )
    typer.echo()
    kinds = ["linear", "nonlinear"]
    print_table(
        ["factor", f"excess ({found['target']})", "chance", *kinds, *(f"untrained {kind}" for kind in kinds)],
        [
            (
                name,
                found["excess"].get(name, {}).get(found["target"]),
                _cell(probed["chance"]),
                *(_cell(model["probes"][name][kind]) for model in (trained, untrained) for kind in kinds),
            )
            for name, probed in trained["probes"].items()
        ],
    )


def _cell(spread: dict[str, Any]) -> str:
    """The mean over runs, and their range where they differ."""
    form = "{:,.0f}" if spread["max"] >= 1000 else "{:.4f}"
    mean, low, high = (form.format(spread[key]) for key in ("mean", "min", "max"))
    return mean if low == high else f"{mean} ({low} to {high})"
