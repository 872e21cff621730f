"""How the winner and its ancestors stood among the others."""

import numpy as np

from evo.genealogy.statistics import floats
from evoctl.output import shown
from evoctl.report.data import ReportData


def ranks(data: ReportData) -> dict[int, tuple[int, int]]:
    """By id, for the winner's line: its place by risk in its generation, and that one's size. Ties share."""
    risks, starts = floats(data.table, "risk"), data.pedigree.starts
    return {
        int(member): (1 + int((risks[first:end] < risks[member]).sum()), int(end - first))
        for member, first, end in zip(data.line, starts, starts[1:], strict=False)
    }


def notes(data: ReportData) -> list[str]:
    winner, risks, starts = data.winner, floats(data.table, "risk"), data.pedigree.starts
    first, end = starts[winner["generation"] : winner["generation"] + 2]
    others = [i for i in first + np.argsort(risks[first:end]) if i != winner["id"] and np.isfinite(risks[i])]
    lines = []
    if others:
        lead = risks[others[0]] - winner["risk"]
        how = (
            f"is ahead of individual {others[0]} by {shown(lead)}"
            if lead
            else f"ties with individual {others[0]}"
        )
        lines.append(f"In its generation, the winner {how} in {data.goal.name}.")
    if places := [place for place, _ in ranks(data).values()][:-1]:
        lines.append(
            f"It descends from founder {data.line[0]}. In their generations, its ancestors had a median rank "
            f"of {np.median(places):g}, and {places.count(1):,} of {len(places):,} came first."
        )
    return [" ".join(lines)] if lines else []
