"""Which worlds the models told apart, in a run that measured it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from string import ascii_uppercase

import numpy as np
from matplotlib.figure import Figure

from ecology import parse_partition
from evo.genealogy.pedigree import Ids
from evo.genealogy.statistics import Floats
from evoctl.report import style, trends
from evoctl.report.curves import KINDS, evenly
from evoctl.report.data import ReportData

_MEMBERS = 200
_LABELLED_WORLDS, _LABELLED_PAIRS = 30, 21


def short_names(data: ReportData) -> dict[str, str]:
    """For those of the legend's partitions that it has no room for. A table beside it has them in full."""
    common = (data.quantity("partition").labels or [])[:KINDS]
    long = [label for label in common if style.short(label) != label]
    sizes = (len(parse_partition(label)) for label in long)
    return {
        label: f"{letter}: {size} {'class' if size == 1 else 'classes'}"
        for letter, label, size in zip(ascii_uppercase, long, sizes, strict=False)
    }


def behaviour(data: ReportData, worlds: Sequence[str], tau: float) -> Figure:
    figure, panels = style.panels(3 if len(worlds) > 1 else 1, height=4.8)
    partitions, short = data.quantity("partition"), short_names(data)
    labels = [short.get(label, label) for label in partitions.labels or ()]
    trends.shares(panels[0], data, replace(partitions, labels=labels))
    if len(worlds) == 1:
        return figure
    _, over_time, matrix = panels
    starts, generations = data.pedigree.starts, data.census.generations
    members = [starts[g] + evenly(starts[g + 1] - starts[g], _MEMBERS) for g in generations]
    pairs = np.triu_indices(len(worlds), 1)
    means = _mean_distances(data, members, len(pairs[0]))
    few = len(pairs[0]) <= _LABELLED_PAIRS
    colours = style.COLOURS if few else style.COLOURS[:1]
    dashes = ["-", "-.", ":"] if few else ["-"]
    over_time.set_prop_cycle(color=colours * len(dashes), linestyle=np.repeat(dashes, len(colours)).tolist())
    lines = over_time.plot(generations, means, linewidth=1.2 if few else 0.7, alpha=1 if few else 0.5)
    names = [f"{a} – {b}" for a, b in combinations(style.distinct(worlds, 12), 2)]
    threshold = over_time.axhline(tau, color=style.INK, linestyle="--", linewidth=1)
    lines, names = (lines, names) if few else (lines[:1], ["a pair of worlds"])
    style.legend(over_time, [*lines, threshold], [*names, f"τ = {tau:.2g}"])
    over_time.set_ylim(bottom=0)
    style.over_generations(over_time, "Mean distance (JS, nats)", data.marks)

    distances = np.full((len(worlds), len(worlds)), np.nan)
    distances[pairs] = distances[pairs[::-1]] = data.winner["distances"]
    image = matrix.imshow(distances, cmap="Blues", vmin=0, vmax=np.nanmax(np.append(distances, tau)) or 1)
    figure.colorbar(image, ax=matrix, fraction=0.045).ax.axhline(tau, color=style.WINNER)
    merged = np.nonzero(distances <= tau)
    matrix.plot(*merged, ".", color=style.WINNER, markersize=min(8, 60 / len(worlds)))
    labels = style.distinct(worlds, 14) if len(worlds) <= _LABELLED_WORLDS else []
    size = 8 if len(worlds) <= 14 else 5
    matrix.set_xticks(range(len(labels)), labels, rotation=90 if len("".join(labels)) > 24 else 0, size=size)
    matrix.set_yticks(range(len(labels)), labels, size=size)
    matrix.set_title("Winner's distances (• ≤ τ)")
    return figure


def _mean_distances(data: ReportData, members: list[Ids], pairs: int) -> Floats:
    """[generation, pair], over the models that have distances."""
    column, means = data.table["distances"], []
    for ids in members:
        lists = column.slice(ids[0], ids[-1] - ids[0] + 1).combine_chunks().take(ids - ids[0])
        rows = lists.flatten().to_numpy(zero_copy_only=False).reshape(-1, pairs)
        rows = rows[np.isfinite(rows).all(1)]
        means.append(rows.mean(0) if len(rows) else np.full(pairs, np.nan))
    return np.array(means)
