"""Findings on the winner: which model it is, and how it and its ancestors stood among the others."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from evo.genealogy.copies import are_copies, model_numbers
from evo.genealogy.snapshot import Snapshot
from evo.genealogy.statistics import floats
from evoctl.output import shown


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def compared_generations(run: Snapshot) -> str:
    """Return the generations from which the winner and the front are taken, in words."""
    if not run.comparable_since:
        return "the whole run"
    if run.comparable_since == run.last:
        return f"generation {run.last:,}"
    return f"generations {run.comparable_since:,} to {run.last:,}"


def original_generation(is_copy: NDArray[np.bool_]) -> int:
    """Return the generation in which a line's last model was made, from which of its members are copies."""
    return int(np.flatnonzero(~is_copy)[-1])


def copies_in(line: pa.Table, subject: str) -> Iterator[str]:
    """Yield what did not change along a line of descent, which starts at its founder."""
    is_copy = are_copies(line)
    made = original_generation(is_copy)
    if made < len(line) - 1:
        original = line["id"][made]
        whose = f"individual {original} of generation {made:,}" if made else f"founder {original}"
        yield f"{subject} is an unchanged copy of {whose}, and has not been trained since."
    if earlier := int(is_copy[:made].sum()):
        yield (
            f"{subject}'s line was copied unchanged in {earlier:,} of the {made:,} generations that led to "
            "its model."
        )


def copies(run: Snapshot) -> Iterator[str]:
    return copies_in(run.table.take(run.line), "The winner")


def front(run: Snapshot) -> Iterator[str]:
    if not run.objectives:
        return
    count, rows = len(run.front), len(run.front_rows)
    with_copies = f" ({rows:,} rows, with their copies)" if rows > count else ""
    is_on = run.winner["id"] in run.front_rows["id"].to_numpy()
    place = "on the front" if is_on else "not on the front"
    yield (
        f"In {compared_generations(run)}, the front of {', '.join(run.objectives)} has "
        f"{counted(count, 'model')}{with_copies}. The winner has the {run.goal.best} {run.goal.name}, and is "
        f"{place}."
    )


def ranks(run: Snapshot) -> list[tuple[int, int]]:
    """Return, along the winner's line, the place by risk in each generation and its size. Ties share."""
    risks, starts = floats(run.table, "risk"), run.pedigree.starts
    return [
        (1 + int((risks[first:end] < risks[member]).sum()), end - first)
        for member, first, end in zip(run.line, starts, starts[1:], strict=False)
    ]


def lead_and_ranks(run: Snapshot) -> Iterator[str]:
    """Copies count neither as the winner's rivals nor as its ancestors, and a centre has no rank."""
    winner, peers = run.winner, run.generation(run.winner["generation"])
    models = model_numbers(peers)
    risks = np.where(models == models[winner["slot"]], np.nan, floats(peers, "risk"))
    if not (np.isnan(risks).all() or run.strategic[winner["generation"]]):
        rival, lead = peers["id"][int(np.nanargmin(risks))], float(np.nanmin(risks)) - winner["risk"]
        how = f"is ahead of individual {rival} by {shown(lead)}" if lead else f"ties with individual {rival}"
        yield f"In its generation, the winner {how} in {run.goal.name}."
    ancestors = np.flatnonzero(~run.line_copies)[:-1]
    places = np.array(ranks(run))[ancestors[~run.strategic[ancestors]], 0]
    if len(places) and run.has_selection:
        yield (
            f"The winner descends from founder {run.line[0]}. In their generations, its ancestors had a "
            f"median rank of {np.median(places):g} by {run.goal.name}, and {(places == 1).sum():,} of "
            f"{len(places):,} came first."
        )
