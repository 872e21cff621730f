"""Findings on how a run was bred and scored, under the settings that each generation had."""

import json
from collections.abc import Iterator, Sequence

import numpy as np

from evo.config import Config
from evo.genealogy.snapshot import Snapshot
from evo.runs.status import described_change
from evoctl.report.standing import counted

_FOUNDERS_NAMED, _STRETCHES_NAMED = 8, 3


def changes(run: Snapshot) -> Iterator[str]:
    return (f"{described_change(turn)}." for turn in run.record.turns())


def retraining(run: Snapshot) -> Iterator[str]:
    if origin := run.record.retrained:
        how = f"with another {', '.join(origin.set)}" if origin.set else "with the same settings"
        yield (
            f"This is one model, trained anew through the line of individual {origin.individual} of "
            f"{origin.name}, {how}."
        )


def strategy(run: Snapshot) -> Iterator[str]:
    if not run.strategic.any():
        return
    stretches = run.history.when(lambda config: config.selection.scheme == "es")
    when = _during(stretches, run.last) if stretches else " in its first generation" * bool(run.last)
    yield (
        f"The run was an evolution strategy{when}. Slot 0 is the centre, and stands for its generation in "
        "the means. The other slots are members, the centre plus noise, which are never the winner."
    )


def strength(run: Snapshot) -> Iterator[str]:
    if "strength" in run.table.column_names and len(known := run.table["strength"].drop_null()):
        low, middle, high = np.quantile(known.to_numpy(), [0, 0.5, 1], method="lower")
        yield (
            "The strength of selection was set anew for each generation, to hold the effective size: its "
            f"median was {middle:.3g}, and it lay between {low:.3g} and {high:.3g}."
        )


def eras(run: Snapshot) -> Iterator[str]:
    for number, era, first in run.history.eras():
        keys = ", ".join(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in era.set.items())
        again = f" and again every {era.every:,}" if era.every else ""
        late = f" (in force since generation {first:,})" if first != era.start else ""
        yield f"Era {number}, from generation {era.start:,}{again}{late}: {keys or 'no change'}."


def donors(run: Snapshot) -> Iterator[str]:
    if not (children := len(np.unique(run.donor_links[0]))):
        return
    had = f"{children:,} {'child' if children == 1 else 'children'} had donors."
    if run.contributions is None:
        yield f"{had} This way of reproducing does not define how much of the winner is each founder's."
        return
    shares = list(run.contributions.items())
    parts = [f"{100 * share:.3g}% from founder {founder}" for founder, share in shares[:_FOUNDERS_NAMED]]
    if rest := shares[_FOUNDERS_NAMED:]:
        parts.append(f"{100 * sum(share for _, share in rest):.3g}% from {counted(len(rest), 'other')}")
    yield f"{had} Training and noise aside, the winner's weights are {', '.join(parts)}."


def islands(run: Snapshot) -> Iterator[str]:
    """The table says who moved. The settings would not: they change, and a dead island is resettled."""
    if run.islands is None:
        return
    children = np.arange(run.pedigree.starts[1], len(run.table))
    migrants = children[run.islands[children] != run.islands[run.pedigree.parents[children]]]
    moves = "no migration"
    if len(migrants):
        first, last = run.table["generation"].to_numpy()[migrants[[0, -1]]]
        when = f"in generation {first:,}" if first == last else f"between generations {first:,} and {last:,}"
        moves = f"{counted(len(migrants), 'migrant')}, {when}"
    count = run.record.config.population.islands
    yield f"The run had {count} islands, with {moves}. The winner is of island {run.winner['island']}."


def scoring(run: Snapshot) -> Iterator[str]:
    config = run.record.config
    if opponents := config.evaluation.opponents:
        yield (
            f"Each individual played {counted(opponents, 'other')} of its generation, so its "
            f"{run.goal.name} compares only within that generation, and the winner is the best of the last."
        )
    elif config.evaluation.resample:
        yield (
            "Each generation was evaluated on cases of its own, so the winner is the best of the last, "
            "and part of each change from one generation to the next is that of the cases."
        )
    elif run.comparable_since == run.record.best_since > 0 and not run.record.retrained:
        yield (
            f"The winner is the best from generation {run.comparable_since:,} on, as the fork could not get "
            "the weights of the best individual before that."
        )
    if stretches := run.history.when(_shares_fitness):
        yield (
            f"Fitness was shared over the cases of {config.selection.sharing}{_during(stretches, run.last)}, "
            f"so it is not the {run.goal.name}'s alone."
        )


def _shares_fitness(config: Config) -> bool:
    return bool(config.selection.sharing) and not config.selection.is_off


def _during(stretches: Sequence[range], last: int) -> str:
    """Return the words that limit a statement to these of a run's generations, or none if they are all."""
    count = sum(map(len, stretches))
    if count == last:
        return ""
    if len(stretches) > _STRETCHES_NAMED:
        return f" in {count:,} of {last:,} generations"
    spans = (f"{one[0]:,}" if len(one) == 1 else f"{one[0]:,} to {one[-1]:,}" for one in stretches)
    return f" in generation{'s' * (count > 1)} {' and '.join(spans)}"
