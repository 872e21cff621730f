"""What a run's ways of breeding and scoring add to its findings, and the points of its front."""

import json
from dataclasses import dataclass

import numpy as np

from evo.genealogy.pedigree import Ids
from evo.genealogy.statistics import Floats
from evoctl.report.curves import drawable, evenly
from evoctl.report.data import ReportData

_FOUNDERS_NAMED = 8
_POINTS = 1_000


@dataclass(frozen=True)
class Scatter:
    """Some individuals, with their values of two objectives."""

    names: list[str]
    ids: Ids
    x: Floats
    y: Floats
    on_front: np.ndarray


def scatters(data: ReportData) -> list[Scatter]:
    """The first objective against each other. Of the front, and of the rest, they have a bounded number."""
    objectives = data.record.config.at(data.last).selection.objectives
    if len(objectives) < 2:
        return []
    ids = np.union1d(data.front[evenly(len(data.front), _POINTS)], evenly(len(data.table), _POINTS))
    values = {
        f"{name} ({way})": drawable(data.table, f"metric_{name}")[ids] for name, way in objectives.items()
    }
    (first, x), *others = values.items()
    kept = np.isfinite(list(values.values())).all(0)
    on_front = np.isin(ids[kept], data.front)
    return [Scatter([first, name], ids[kept], x[kept], y[kept], on_front) for name, y in others]


def notes(data: ReportData) -> list[str]:
    config, lines = data.record.config.at(data.last), []
    if len(data.donor_links[0]):
        lines.append(f"{len(np.unique(data.donor_links[0])):,} children had donors. {_contributions(data)}")
    if data.islands is not None:
        migration, count = config.population.migration, config.population.islands
        moves = f"{migration.count} from each moving on every {migration.every} generations"
        lines.append(
            f"Selection was within each of {count} islands, with "
            f"{moves if migration.every and migration.count else 'no migration'}. "
            f"The winner is of island {data.winner['island']}."
        )
    if len(objectives := config.selection.objectives) > 1:
        lines.append(f"{len(data.front):,} individuals are on the front of {', '.join(objectives)}.")
    for number, era in enumerate(config.eras, start=1):
        keys = ", ".join(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in era.set.items())
        again = f" and again every {era.every:,}" if era.every else ""
        lines.append(f"Era {number}, from generation {era.start:,}{again}: {keys or 'no change'}.")
    if config.evaluation.resample:
        lines.append(
            "Each generation was evaluated on cases of its own, so the winner is the best of the last, "
            "and part of each change from one generation to the next is that of the cases."
        )
    if config.selection.sharing:
        lines.append(
            f"Fitness was shared over the cases of {config.selection.sharing}, so it is not the risk's alone."
        )
    return lines


def _contributions(data: ReportData) -> str:
    if data.contributions is None:
        return "This way of reproducing does not define how much of the winner is each founder's."
    shares = list(data.contributions.items())
    parts = [f"{100 * share:.3g}% from founder {founder}" for founder, share in shares[:_FOUNDERS_NAMED]]
    if rest := shares[_FOUNDERS_NAMED:]:
        parts.append(f"{100 * sum(share for _, share in rest):.3g}% from {len(rest):,} others")
    return f"Training and noise aside, the winner's weights are {', '.join(parts)}."
