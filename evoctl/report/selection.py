"""Whether parents were drawn as their fitness says, and what that did to the risk and the traits."""

import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from evo.genealogy.pedigree import Ids
from evo.genealogy.statistics import Z_95, Floats, by_quantity, of_logarithms, parts_of_change, signed
from evoctl.report import style
from evoctl.report.curves import clipped, drawable, evenly
from evoctl.report.data import ReportData

_TRAITS = 5


def drawn_traits(data: ReportData) -> list[str]:
    """A choice has no mean to draw, unless it is the share of true."""
    traits = {f"trait_{name}": trait for name, trait in data.record.config.traits.items()}
    return [column for column in data.traits if not traits[column].choices or traits[column].type is bool][
        :_TRAITS
    ]


def diagnostics(data: ReportData) -> Figure | None:
    if not (data.last and data.has_selection):
        return None
    traits = drawn_traits(data)
    figure, panels = style.panels(4 + len(traits), height=3.5)
    risk, shown = signed(data.statistics["risk"], data.goal.sign), 1 + evenly(data.last)
    _draws(panels[0], risk, shown, style.short(data.goal.name, 14))
    _residuals(panels[1], risk, shown)
    _split(panels[2], data, risk)
    sizes = np.diff(data.pedigree.starts)
    panels[3].plot(shown, sizes[shown - 1], color=style.GREY, linestyle="--", linewidth=1, label="census")
    marker = "o" if len(shown) == 1 else None
    panels[3].plot(
        shown,
        drawable(risk, "effective_size")[shown],
        color=style.COLOURS[0],
        marker=marker,
        label="effective",
    )
    panels[3].set_ylim(0, 1.08 * sizes.max())
    style.legend(panels[3])
    style.over_generations(panels[3], "Population size")
    logs = by_quantity(of_logarithms(data.table, data.record))
    for axes, column in zip(panels[4:], traits, strict=True):
        name = f"{'ln ' * (column in logs)}{column.removeprefix('trait_')}"
        _against_drift(axes, (data.statistics | logs)[column], name)
    for axes in panels:
        style.mark_turns(axes, data.marks)
    return figure


def _draws(axes: Axes, risk: pa.Table, shown: Ids, name: str) -> None:
    price, sd, drawn = (drawable(risk, name)[shown] for name in ("price", "sd", "selection"))
    axes.fill_between(shown, price - Z_95 * sd, price + Z_95 * sd, color=style.COLOURS[0], alpha=0.18, lw=0)
    label = "Price term, 95%" if len(shown) > 1 and (sd > 0).any() else "Price term"
    axes.plot(
        shown,
        price,
        color=style.COLOURS[0],
        linewidth=1,
        marker="_" if len(shown) == 1 else None,
        label=label,
    )
    axes.plot(shown, drawn, "o", color=style.INK, markersize=_dot(shown), label="drawn parents")
    style.legend(axes)
    style.over_generations(axes, f"Change in {name} by choice of parents")


def _residuals(axes: Axes, risk: pa.Table, shown: Ids) -> None:
    z = drawable(risk, "z")[shown]
    axes.plot(shown, z, "o", color=style.INK, markersize=_dot(shown))
    limit = 1.1 * np.nanmax(np.abs(np.append(z, 3)))
    axes.set(ylim=(-limit, limit), xlim=(0, shown[-1] + 1))
    if np.isnan(z).all():
        why = (
            "the draws are not independent"
            if risk["sd"].null_count == len(risk)
            else "the possible parents are all alike"
        )
        axes.text(0.5, 0.5, f"No z: {why}", ha="center", va="center", transform=axes.transAxes)
        style.over_generations(axes, "z of the draw")
    else:
        axes.axhspan(-Z_95, Z_95, color=style.COLOURS[0], alpha=0.18, linewidth=0)
        style.over_generations(axes, "z of the draw (95% in the band)")


def _split(axes: Axes, data: ReportData, risk: pa.Table) -> None:
    """In self-play only the choice of parents can be told, as that is within a generation."""
    name, is_comparable = style.short(data.goal.name, 14), not data.record.config.evaluation.opponents
    parts = list(parts_of_change(risk, data.history.evaluation_shifts).items())[
        : None if is_comparable else 2
    ]
    shown, means = evenly(len(risk)), drawable(risk, "mean")
    for (label, steps), colour in zip(parts, style.COLOURS, strict=False):
        axes.plot(shown, np.nancumsum(clipped(steps))[shown], color=colour, label=label)
    if is_comparable:
        axes.plot(shown, means[shown] - means[0], color=style.INK, label="total")
    style.legend(axes)
    style.over_generations(axes, f"Change in {name}, summed")


def _against_drift(axes: Axes, rows: pa.Table, name: str) -> None:
    shown = evenly(len(rows))
    reach = Z_95 * np.sqrt(np.nancumsum(drawable(rows, "drift_sd") ** 2))[shown]
    axes.fill_between(shown, -reach, reach, color=style.FAINT, linewidth=0, label="drift, 95%")
    axes.plot(
        shown, _total(rows, "selection")[shown], color=style.COLOURS[0], label="choice of parents, summed"
    )
    style.legend(axes)
    style.over_generations(axes, f"{style.short(name, 18)} against drift")


def _total(rows: pa.Table, column: str) -> Floats:
    return np.nancumsum(drawable(rows, column))


def _dot(shown: Ids) -> float:
    return 3.5 if len(shown) < 60 else 1.5
