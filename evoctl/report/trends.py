"""The risk, the traits and the metrics over the generations."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from evoctl.report import style
from evoctl.report.curves import KINDS, Quantity, evenly
from evoctl.report.data import ReportData
from evoctl.report.fronts import Scatter
from evoctl.report.training import Training

MAX_PANELS = 12
_SEPARATOR = "[/.]"


def risk_and_traits(data: ReportData) -> Figure:
    columns = ["risk", *data.varying_traits][:MAX_PANELS]
    figure, panels = style.panels(len(columns), height=3.5 if len(columns) < 4 else 3.1)
    for axes, column in zip(panels, columns, strict=True):
        quantity = data.quantity(column)
        (shares if quantity.labels else curve)(axes, data, quantity)
    _count_diverged(panels[0], data)
    style.legend(panels[0])
    return figure


def _count_diverged(axes: Axes, data: ReportData) -> None:
    """A cross at the top of each generation whose mean risk leaves somebody out."""
    if len(born := np.unique(data.table["generation"].to_numpy()[data.diverged])):
        born = born[evenly(len(born))]
        look: dict[str, Any] = {
            "color": style.INK,
            "markersize": 4,
            "clip_on": False,
            "label": "some diverged",
        }
        axes.plot(born, np.ones(len(born)), "x", transform=axes.get_xaxis_transform(), scaley=False, **look)


def curve(axes: Axes, data: ReportData, quantity: Quantity) -> None:
    spread, born = data.spread(quantity), data.winner["generation"]
    style.band(axes, spread, middle=data.middle)
    generations = np.append(spread.generations[spread.generations < born], born)
    line = quantity.values[data.line[generations]]
    width = 1.2 if len(generations) < 100 else 0.6
    look: dict[str, Any] = {"color": style.WINNER, "linewidth": width, "zorder": 1.9}
    # Between two drawn generations, the line is dotted if it was only copied.
    is_copied = np.diff(np.cumsum(~data.line_copies)[generations]) == 0
    for steps, dashes, label in ((is_copied, ":", "copied unchanged"), (~is_copied, "-", "winner's line")):
        if steps.any() and data.has_selection:  # Otherwise it is the blue line.
            gaps = np.flatnonzero(~steps) + 1
            x, y = (np.insert(values.astype(float), gaps, np.nan) for values in (generations, line))
            axes.plot(x, y, linestyle=dashes, label=label, **look)
    axes.plot(born, line[-1], "*", color=style.WINNER, markersize=10)
    style.over_generations(axes, style.short(quantity.name), data.marks)
    if quantity.log or style.spans_decades(np.concatenate([spread.mean, spread.low, line])):
        style.log_scale(axes)


def shares(axes: Axes, data: ReportData, quantity: Quantity) -> None:
    """The commonest values, stacked."""
    labels = quantity.labels or []
    found = data.census.shares(quantity.values, len(labels))
    layers, names = list(found[:KINDS]), labels[:KINDS]
    if len(labels) > KINDS:
        layers, names = [*layers, found[KINDS:].sum(0)], [*names, "others"]
    generations = data.census.generations
    if len(generations) == 1:  # An area needs a width.
        generations, layers = np.array([-0.5, 0.5]), [layer.repeat(2) for layer in layers]
    areas = axes.stackplot(generations, layers, colors=[*style.COLOURS, style.GREY], linewidth=0)
    style.legend(axes, areas, names)
    style.over_generations(axes, f"{style.short(quantity.name, 24)}: shares", data.marks)
    axes.set(ylim=(0, 1), xmargin=0)


def front(data: ReportData) -> Figure | None:
    """The first objective against each of the others."""
    if (points := Scatter.of(data)) is None:
        return None
    labels = style.distinct(list(points.objectives))
    (first, x), *others = list(zip(labels, points.objectives.values(), strict=True))[: 1 + MAX_PANELS]
    figure, panels = style.panels(len(others), height=4.4 if len(others) < 3 else 3.4)
    kinds = {
        "dominated": (~points.on_front, "o", style.FAINT, 4),
        "front": (points.on_front, "o", style.COLOURS[0], 4),
        "winner": (points.ids == data.winner["id"], "*", style.WINNER, 12),
    }
    for axes, (label, y) in zip(panels, others, strict=True):
        for kind, (chosen, marker, colour, size) in kinds.items():
            if chosen.any():
                axes.plot(x[chosen], y[chosen], marker, color=colour, markersize=size, label=kind)
        axes.set(xlabel=first, ylabel=label)
    style.legend(panels[0])
    return figure


def metrics(data: ReportData) -> Figure | None:
    """Related metrics share a panel."""
    groups = []
    for stem, family in families([column.removeprefix("metric_") for column in data.metrics]).items():
        if names := [
            name for name in family if name != "risk_before_mutation" and not data.is_the_goal(name)
        ]:
            parts = np.array_split(names, -(-len(names) // len(style.COLOURS)))
            groups += [(turn, stem, part.tolist()) for turn, part in enumerate(parts)]
    # Where panels run out, every family has one before any has two.
    groups = sorted(sorted(groups)[:MAX_PANELS], key=lambda group: group[1])
    if not groups:
        return None
    figure, panels = style.panels(len(groups))
    for axes, (_, stem, names) in zip(panels, groups, strict=True):
        quantities = [data.quantity(f"metric_{name}") for name in names]
        if len(names) == 1:
            curve(axes, data, quantities[0])
        else:
            _means(axes, data, stem, quantities)
    return figure


def training(logged: Training) -> Figure:
    figure, panels = style.panels(len(logged.curves))
    titles = style.distinct([name for name, *_ in logged.curves])
    for axes, title, (_, places, values) in zip(panels, titles, logged.curves, strict=True):
        axes.plot(places, values, color=style.WINNER, linewidth=1.2, marker="." if len(places) < 60 else None)
        style.over_generations(axes, title)
        axes.set_xlabel(logged.axis)
        if style.spans_decades(values):
            style.log_scale(axes)
    return figure


def families(names: Sequence[str]) -> dict[str, list[str]]:
    """`loss_north` and `held_out_loss` go with `loss`, if that is a metric. Others go by their first word."""
    words = {name: f"_{re.sub(_SEPARATOR, '_', name)}_" for name in names}
    stems = {name: min((other for other in names if words[other] in words[name]), key=len) for name in names}
    sizes, found = Counter(stems.values()), defaultdict(list)
    for name, stem in stems.items():
        found[stem if sizes[stem] > 1 else words[name].split("_")[1]].append(name)
    return found


def _means(axes: Axes, data: ReportData, stem: str, quantities: list[Quantity]) -> None:
    means = [data.spread(quantity).mean for quantity in quantities]
    marker = None if data.last else "o"
    lines = [
        axes.plot(data.census.generations, mean, color=colour, linewidth=1.2, marker=marker)[0]
        for mean, colour in zip(means, style.COLOURS, strict=False)
    ]
    labels = style.distinct([q.name.replace(stem, "", 1).strip("_/.") or q.name for q in quantities], 20)
    style.legend(axes, lines, labels)
    style.over_generations(
        axes, f"{style.short(stem, 24)}: {'centres' if data.strategic.all() else 'means'}", data.marks
    )
    if style.spans_decades(np.concatenate(means)):
        style.log_scale(axes)
