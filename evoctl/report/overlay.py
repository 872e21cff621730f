"""Conditions drawn over each other: the mean over seeds, its 95% interval, and faintly each seed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from evo.locations import Location
from evo.runs.status import write_file
from evo.studies.intervals import Estimate
from evoctl.output import Summary, quantity_name, quantity_title
from evoctl.report import style

_MOST_PANELS = 12
_MOST_SINGLE_RUNS = 30


def write_overlay(conditions: Sequence[Summary], names: Sequence[str], file: Location) -> None:
    sweeps = all(condition["sweep"] for condition in conditions)
    if sweeps:
        names = [name for name in names if any(name in c["sweep"]["quantities"] for c in conditions)]
    names = names[:_MOST_PANELS]
    pairs = list(dict.fromkeys(_first_objectives(c) for c in conditions if c["front"] and not sweeps))
    with style.styled():
        figure, panels = style.panels(len(pairs) + len(names), height=3.4)
        for axes, objectives in zip(panels, pairs, strict=False):
            draw_fronts(axes, conditions, objectives)
        for axes, name in zip(panels[len(pairs) :], names, strict=True):
            (draw_sweeps if sweeps else draw_curves)(axes, conditions, name)
        keys = [Line2D([], [], **look) for look in _looks(conditions)]
        titles = style.distinct([condition["label"] for condition in conditions], 70)
        labels = [f" {title}{_diverged(c)}" for title, c in zip(titles, conditions, strict=True)]
        figure.legend(keys, labels, loc="outside lower center", ncols=2)
        figure.set_figheight(figure.get_figheight() + 0.1 * len(conditions))
        contents = style.rendered(figure)[Path(file.name).suffix.lower().lstrip(".")]
    write_file(file, contents)


def _diverged(condition: Summary) -> str:
    return (
        f" ({condition['diverged']:,} of {condition['individuals']:,} diverged)"
        if condition["diverged"]
        else ""
    )


def _first_objectives(condition: Summary) -> tuple[str, ...]:
    return tuple(f"{name} ({way})" for name, way in condition["front"]["objectives"].items())[:2]


def draw_fronts(axes: Axes, conditions: Sequence[Summary], objectives: tuple[str, ...]) -> None:
    """Draw every seed's front, in its first two objectives."""
    for condition, look in zip(conditions, _looks(conditions), strict=True):
        if condition["front"] and _first_objectives(condition) == objectives:
            points = [point[:2] for front in condition["front"]["points"] for point in front]
            axes.plot(*np.reshape(points, (-1, 2)).T, "o", color=look["color"], markersize=2.5, alpha=0.6)
    across, up = style.distinct(objectives)
    axes.set(title="Pareto fronts", xlabel=across, ylabel=up)


def draw_curves(axes: Axes, conditions: Sequence[Summary], name: str) -> None:
    title = quantity_title(name)
    style.over_generations(
        axes, f"mean {style.short(title)}" if title == quantity_name(name) else style.short(title, 40)
    )
    singly = sum(len(condition["seeds"]) for condition in conditions) <= _MOST_SINGLE_RUNS
    for condition, look in zip(conditions, _looks(conditions), strict=True):
        if name in condition["quantities"]:
            curve = condition["quantities"][name]["curve"]
            marker = {"marker": "o"} if len(curve) == 1 else {}
            _draw(axes, range(len(curve)), curve, look | marker | {"label": condition["label"]}, singly)
    if name.startswith("geometric_"):
        style.log_scale(axes)


def draw_sweeps(axes: Axes, conditions: Sequence[Summary], name: str) -> None:
    axes.set_title(style.short(quantity_title(name), 40))
    for condition, look in zip(conditions, _looks(conditions), strict=True):
        sweep = condition["sweep"]
        if name in sweep["quantities"]:
            axes.set_xlabel(style.short(sweep["trait"]))
            points = sorted(zip(sweep["values"], sweep["quantities"][name], strict=True), key=lambda p: p[0])
            places, estimates = zip(*points, strict=True)
            _draw(axes, places, estimates, look | {"marker": "o", "label": condition["label"]}, singly=True)
    if all(condition["sweep"]["log"] for condition in conditions):
        axes.set_xscale("log")
        style.plain_log_ticks(axes.xaxis, *axes.get_xlim())


def _looks(conditions: Sequence[Summary]) -> list[dict[str, Any]]:
    """Controls are dashed. A lone one is grey; one of several has the colour of what it controls."""
    colours = dict(zip((c["label"] for c in conditions), style.palette(len(conditions)), strict=True))
    controlled = {condition["control"]: colours[condition["label"]] for condition in reversed(conditions)}
    controls = [condition["label"] for condition in conditions if condition["neutral"]]
    for label in controls:
        colours[label] = style.GREY if len(controls) == 1 else controlled.get(label, colours[label])
    return [{"color": colours[c["label"]], "linestyle": "--" if c["neutral"] else "-"} for c in conditions]


def _draw(
    axes: Axes, places: Sequence[Any], estimates: Sequence[Estimate], look: dict[str, Any], singly: bool
) -> None:
    mean, low, high = np.array([[each["mean"], each["low"], each["high"]] for each in estimates], float).T
    values = np.array([each["values"] for each in estimates], float)
    axes.plot(places, mean, **look)
    if values.shape[1] > 1:
        if singly:
            axes.plot(places, values, color=look["color"], linewidth=0.6, alpha=0.45)
        # The band of a few seeds can be many times as wide as the data, and must not set the scale.
        limits = axes.dataLim.frozen()
        axes.fill_between(places, low, high, color=look["color"], alpha=0.12, linewidth=0)
        axes.dataLim.set(limits)
