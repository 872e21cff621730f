"""The look of every figure. Make and render figures inside `styled()`."""

import io
import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from colorsys import hsv_to_rgb
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import Formatter, MaxNLocator, NullLocator
from matplotlib.transforms import offset_copy

from evo.genealogy.statistics import Floats
from evoctl.report.curves import Spread

INK, GREY, FAINT, WINNER, DONOR = "#20242b", "#79808a", "#d9dce1", "#d7263d", "#e8912d"
COLOURS = ("#2f6db3", "#e8912d", "#2a9d74", "#9467bd", "#56b4e9", "#a6611a", "#d677b0", "#9aa53a")
WIDTH_INCHES = 10.5
_PANELS_IN_A_ROW = 3
_CHARACTERS_IN_A_ROW = 160
"""Of a legend, across the whole figure."""

_STYLE = {
    "font.size": 9,
    "text.color": INK,
    "text.parse_math": False,  # Names may hold dollar signs.
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.titley": 1.0,
    "axes.edgecolor": GREY,
    "axes.labelcolor": INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.xmargin": 0.02,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "lines.linewidth": 1.5,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "legend.columnspacing": 1,
    "legend.handlelength": 1.4,
    "savefig.dpi": 140,
    "svg.fonttype": "none",
    "svg.hashsalt": "evo",
}


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # A name in a script that the bundled font lacks shows as boxes in the PNG, and whole in the SVG.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def panels(count: int, height: float = 3.2) -> tuple[Figure, list[Axes]]:
    """A figure of the report's width. `height` is that of a row, in inches."""
    rows = math.ceil(count / _PANELS_IN_A_ROW)
    figure = Figure((WIDTH_INCHES, rows * height), layout="constrained")
    grid = figure.add_gridspec(rows, math.ceil(count / rows))
    return figure, [figure.add_subplot(grid[index]) for index in range(count)]


def short(name: str, most: int = 32) -> str:
    """A user's name for something, on one line and short enough for a label."""
    name = "".join(character if character.isprintable() else " " for character in name)
    return name if len(name) <= most else f"{name[: most // 2]}…{name[-(most // 2 - 1) :]}"


def distinct(names: Sequence[str], most: int = 32) -> list[str]:
    """Shorten each name. Those that would then look alike show where they differ, or get a number."""
    labels = [short(name, most) for name in names]
    for label in (label for label, count in Counter(labels).items() if count > 1):
        places = [place for place, other in enumerate(labels) if other == label]
        columns = enumerate(zip(*(names[place] for place in places), strict=False))
        start = max(next((at for at, column in columns if len(set(column)) > 1), 0) - most // 4, 0)
        parts = [f"…{short(names[place][start : start + most - 2], most)}…" for place in places]
        for place, part in zip(places, parts, strict=True):
            labels[place] = part if parts.count(part) == 1 else f"{label} ({place + 1})"
    return labels


def palette(count: int) -> list[str]:
    """As many colours, no two the same."""
    if count <= len(COLOURS):
        return list(COLOURS[:count])
    # Neighbours in hue differ in brightness.
    return [to_hex(hsv_to_rgb(place / count, 0.85, 0.6 if place % 2 else 0.9)) for place in range(count)]


def mark_turns(axes: Axes, marks: Mapping[Any, str]) -> None:
    """A dotted line at each of these generations that the axes show. The first has its word."""
    low, high = axes.get_xlim()
    shown = [generation for generation in marks if low <= generation <= high]
    for generation in shown:
        axes.axvline(generation, color=INK, linewidth=1, linestyle=":", zorder=4)
    for generation in shown[:1]:
        place = generation, 0.99
        axes.text(*place, f" {marks[generation]}", size=8, va="top", transform=axes.get_xaxis_transform())


def over_generations(axes: Axes, title: str, marks: Mapping[int, str] | None = None) -> None:
    """Call it once the axes' data is drawn."""
    mark_turns(axes, marks or {})
    axes.set_title(title)
    axes.set_xlabel("generation")
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))


def log_scale(axes: Axes) -> None:
    axes.set_yscale("log")
    plain_log_ticks(axes.yaxis, *axes.get_ylim())


class _PlainTicks(Formatter):
    """Labels with as few digits as tell the ticks apart, and say where each one is."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:.3g}"

    def format_ticks(self, values: list[float]) -> list[str]:
        gaps = np.diff(np.sort(values)) / np.abs(np.sort(values)[1:])
        digits = max(3, 2 - math.floor(math.log10(gaps.min(initial=1) or 1)))
        return [f"{value:.{min(digits, 17)}g}" for value in values]


def plain_log_ticks(axis: Any, low: float, high: float) -> None:
    """Matplotlib's own labels on a log axis need the math parser."""
    axis.set_major_formatter(_PlainTicks())
    axis.set_minor_locator(NullLocator())
    if high < 3 * low:
        axis.set_ticks([tick for tick in MaxNLocator(5).tick_values(low, high) if low <= tick <= high])
    elif high < 100 * low:
        axis.set_ticks(sorted({float(f"{tick:.2g}") for tick in np.geomspace(low, high, 6)[1:-1]}))


def spans_decades(values: Floats) -> bool:
    finite = values[np.isfinite(values)]
    return bool(finite.size and 0 < 1000 * finite.min() < finite.max())


def band(axes: Axes, spread: Spread, colour: str = COLOURS[0], middle: str = "mean") -> None:
    label = f"{middle}, 10–90%" if spread.has_band else middle
    axes.fill_between(spread.generations, spread.low, spread.high, color=colour, alpha=0.18, linewidth=0)
    marker = "o" if len(spread.generations) == 1 else None
    axes.plot(spread.generations, spread.mean, color=colour, label=label, marker=marker)


def legend(
    axes: Axes, handles: Sequence[Any] = (), names: Sequence[str] = (), beside: str | None = None
) -> None:
    """Draw a legend where it covers nothing: below the axes, or with a title `beside` them.

    By default it has the labels of what is drawn. Users' names must be given, as a label that starts with an
    underscore is dropped.
    """
    if not handles:
        handles, names = axes.get_legend_handles_labels()
    labels = [f" {name}" for name in distinct(names)]
    if beside is not None:
        axes.legend(handles, labels, title=beside, loc="upper left", bbox_to_anchor=(1, 1))
        return
    spec = axes.get_subplotspec()
    assert spec is not None and isinstance(axes.figure, Figure)
    characters = _CHARACTERS_IN_A_ROW // spec.get_gridspec().ncols
    below = offset_copy(axes.transAxes, axes.figure, y=-28, units="points")
    columns = max(characters // (max(map(len, labels), default=0) + 6), 1)
    axes.legend(
        handles, labels, loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=below, ncols=columns
    )


def rendered(figure: Figure) -> dict[str, bytes]:
    """The figure's files, by suffix."""
    png, svg = io.BytesIO(), io.BytesIO()
    # Saving would otherwise draw everything once more per format, just to lay it out.
    if engine := figure.get_layout_engine():
        engine.execute(figure)
    figure.set_layout_engine(None)
    figure.savefig(png, format="png", metadata={"Software": None})
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return {"png": png.getvalue(), "svg": svg.getvalue()}
