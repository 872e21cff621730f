"""The genealogy, the survivors' tree and the Muller plot."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import ListedColormap, LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from evo.genealogy.pedigree import NOBODY
from evo.genealogy.statistics import Floats
from evoctl.report import standing, style
from evoctl.report.curves import Quantity, evenly
from evoctl.report.data import Donations, ReportData
from evoctl.report.layout import MAX_ROWS, Window, traced

_GENERATIONS, MAX_DOTS = 61, 60
_TIPS, _LEVELS = 100, 120
_FOUNDER_BANDS = 40
_MAX_VECTOR_MARKS = 1_500
_HALO = "#f6b9c0"
# Viridis without its palest yellow, which is lost on white.
_RAMP = ListedColormap(colormaps["viridis"](np.linspace(0, 0.94, 256))).with_extremes(bad=style.GREY)


def genealogy(data: ReportData, quantity: Quantity) -> Figure:
    figure, (axes,) = style.panels(1, height=4.2 if data.record.config.population.size <= 40 else 6)
    draw_genealogy(axes, data, quantity)
    return figure


def around_the_winner(data: ReportData) -> tuple[Window, Donations]:
    window = data.window(data.winner["generation"] + _GENERATIONS // 6, _GENERATIONS)
    return window, data.donations(window, data.line, "the winner's")


def draw_genealogy(axes: Axes, data: ReportData, quantity: Quantity) -> None:
    window, donations = around_the_winner(data)
    first, last = window.generations[[0, -1]]
    places = np.column_stack([window.generations, window.heights])
    edges = np.stack([np.column_stack([window.generations - 1, window.parent_heights]), places], axis=1)
    values = quantity.values[window.ids]
    faces = _colour_scale(axes, quantity, values).to_rgba(values)
    diverged = data.diverged[window.ids]
    if window.rows > MAX_DOTS:
        faces[diverged] = 0  # A gap.
        _cells(axes, window, faces)
        strokes = [(window.surviving, style.INK, 0.6), (window.winning, "white", 4)]
    else:
        diameter = np.clip(min(190 / window.rows, 400 / (last - first + 1)), 2.2, 8)
        _marks(axes, places, faces, diverged, diameter)
        strokes = [(~window.surviving, style.FAINT, 0.8), (window.surviving, style.INK, 1)]
    for chosen, colour, width in (*strokes, (window.winning, style.WINNER, 2.2)):
        # One path with gaps is drawn far sooner than as many lines.
        pieces = edges[chosen & (window.generations > first)]
        path = np.pad(pieces, [(0, 0), (0, 1), (0, 0)], constant_values=np.nan).reshape(-1, 2)
        axes.plot(*path.T, color=colour, linewidth=width)
    if len(donations.children):
        pieces = list(np.stack([places[donations.children], places[donations.donors]], axis=1))
        axes.add_collection(
            LineCollection(pieces, colors=style.DONOR, linewidths=0.7, linestyles="--", zorder=1.9)
        )
    for height in data.shores:
        axes.axhline(height, color=style.COLOURS[4], linewidth=1.2)
    _star(axes, data, *places[window.winning][-1])
    part = "" if last - first == data.last else f", generations {first:,} to {last:,}"
    some = f" ({MAX_ROWS} of each {window.rows:,})" if window.rows > MAX_ROWS else ""
    style.over_generations(axes, f"Genealogy{part}{some}", data.marks)
    _without_heights(axes)


def _marks(axes: Axes, places: Floats, faces: Floats, diverged: np.ndarray, diameter: float) -> None:
    (x, y), sound = places.T, ~diverged
    axes.scatter(x[sound], y[sound], s=diameter**2, c=faces[sound], linewidths=0, zorder=3)
    axes.scatter(x[diverged], y[diverged], s=diameter**2, c=style.INK, marker="x", linewidths=1, zorder=3)


def _cells(axes: Axes, window: Window, faces: Floats) -> None:
    """Too many for dots: each generation is a column of cells."""
    first, last = window.generations[[0, -1]]
    columns = []
    for generation in range(first, last + 1):
        members = np.flatnonzero(window.generations == generation)
        ordered = members[window.heights[members].argsort()]
        rows = min(window.rows, MAX_ROWS)
        columns.append(faces[ordered[np.arange(rows) * len(ordered) // rows]])
    extent = (first - 0.5, last + 0.5, 0, 1)
    axes.imshow(np.stack(columns, 1), extent=extent, origin="lower", aspect="auto", interpolation="none")


def survivors(data: ReportData, quantity: Quantity) -> Figure:
    """A long run's branches all lie near its end, so there time is drawn back from the end, in decades."""
    living, last, born = data.pedigree.living, data.last, data.winner["generation"]
    tips = np.union1d(living[evenly(len(living), _TIPS)], [data.winner["id"]])
    long = last >= _LEVELS
    ages = np.geomspace(1, last + 1, _LEVELS).round().astype(int) - 1 if long else np.arange(last + 1)
    generations = np.union1d(last - ages, [born])
    lines = traced(data.pedigree, tips, generations)
    times = -np.log10(last + 1 - generations) if long else generations
    # Each individual stands at the middle of the tips that descend from it.
    levels, columns = np.nonzero(lines != NOBODY)
    ids, seen, node = np.unique(lines[levels, columns], return_index=True, return_inverse=True)
    places = np.column_stack([times[levels[seen]], np.bincount(node, columns) / np.bincount(node)])
    above = places[ids.searchsorted(lines[np.maximum(levels[seen] - 1, 0), columns[seen]])]
    elbows = np.stack([above, np.column_stack([above[:, 0], places[:, 1]]), places], axis=1)
    winning = np.isin(ids, data.line)

    figure, (axes,) = style.panels(1, height=3.2 if len(tips) <= 40 else 5)
    faces = _colour_scale(axes, quantity, quantity.values[ids]).to_rgba(quantity.values[ids])
    width, many = 2.4 if len(tips) <= 40 else 1.4, len(ids) > _MAX_VECTOR_MARKS
    axes.plot(*elbows[winning].reshape(-1, 2).T, color=_HALO, linewidth=width + 7, zorder=1)
    axes.add_collection(LineCollection(list(elbows), colors=faces, linewidths=width, rasterized=many))
    ends = np.isin(ids, tips) | (levels[seen] == 0)
    _marks(axes, places[ends], faces[ends], data.diverged[ids[ends]], 2 * width)
    _star(axes, data, *places[winning][-1])
    some = f"{_TIPS} of " if len(living) > _TIPS else ""
    style.over_generations(axes, f"Ancestry of {some}the last generation", {} if long else data.marks)
    if long:
        style.mark_turns(axes, {-np.log10(last + 1 - at): word for at, word in data.marks.items()})
        marks = np.array([0, *10 ** np.arange(int(np.log10(last / 2)) + 1), last])
        axes.set_xticks(-np.log10(marks + 1), [f"{mark:,}" for mark in marks])
        axes.set_xlabel("generations before the last")
    _without_heights(axes)
    return figure


def muller(data: ReportData) -> Figure:
    pedigree, fixation = data.pedigree, data.pedigree.fixation()
    end = data.last if fixation is None else min(data.last, max(10, fixation * 5 // 4))
    generations = evenly(end + 1)
    members = [pedigree.founders[pedigree.starts[g] : pedigree.starts[g + 1]] for g in generations]
    shares = np.transpose([np.bincount(m, minlength=pedigree.starts[1]) / len(m) for m in members])
    tops = shares.cumsum(0)
    prominence = shares.sum(1)
    prominence[data.line[0]] = np.inf  # The winner's founder is named, however small its band.
    by_area = np.argsort(-prominence, kind="stable")[:_FOUNDER_BANDS]
    figure, (axes,) = style.panels(1, height=3.2)
    axes.set_facecolor("#eef0f3")
    times = generations if end else np.array([-0.5, 0.5])
    named = len(style.COLOURS)
    areas = [
        axes.fill_between(
            times,
            tops[founder] - shares[founder],
            tops[founder],
            facecolor=style.COLOURS[rank] if rank < named else style.FAINT,
            edgecolor="white",
            linewidth=0.4,
        )
        for rank, founder in enumerate(by_area)
    ]
    role = "winner" if len(data.line) == 1 else "the winner's founder"
    names = [f"{one} ({role})" if one == data.line[0] else str(one) for one in by_area[:named]]
    style.legend(axes, areas[:named], names, beside="founder")
    if fixation:
        axes.axvline(fixation, color=style.INK, linewidth=1, linestyle="--")
    outcome = "no founder has taken over" if fixation is None else f"fixation in generation {fixation:,}"
    style.over_generations(axes, f"Founders' shares: {outcome}", data.marks)
    axes.set(ylim=(0, 1), xlim=(times[0], times[-1]))
    return figure


def _colour_scale(axes: Axes, quantity: Quantity, values: Floats) -> ScalarMappable:
    """Colours for these values, explained beside the axes."""
    name = style.short(quantity.name)
    if quantity.labels:
        count = min(len(quantity.labels), len(style.COLOURS))
        palette = ListedColormap(style.COLOURS[:count]).with_extremes(over=style.GREY, bad=style.GREY)
        labels = [*quantity.labels[:count], *(["others"] if len(quantity.labels) > count else [])]
        patches = [Patch(color=colour) for colour in (*style.COLOURS, style.GREY)[: len(labels)]]
        style.legend(axes, patches, labels, beside=name)
        return ScalarMappable(Normalize(-0.5, count - 0.5), palette)
    low, high = quantity.extent(values)
    colours = ScalarMappable((LogNorm if quantity.log else Normalize)(low, high), _RAMP)
    bar = axes.figure.colorbar(colours, ax=axes, label=name, fraction=0.025, pad=0.015, aspect=28)
    bar.ax.spines["outline"].set_visible(False)
    if quantity.log:
        style.plain_log_ticks(bar.ax.yaxis, low, high)
    return colours


def _star(axes: Axes, data: ReportData, x: float, y: float) -> None:
    look: dict[str, Any] = {"color": style.WINNER, "markersize": 15, "markeredgecolor": "white", "zorder": 5}
    axes.plot(x, y, "*", clip_on=False, **look)
    original = data.line[standing.original_generation(data.line_copies)]
    copied = "" if original == data.winner["id"] else f", a copy of {original}"
    axes.set_title(f"★ winner: {data.winner['id']}{copied}", loc="right", color=style.WINNER, size=9)


def _without_heights(axes: Axes) -> None:
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)
    axes.margins(y=0.04)
