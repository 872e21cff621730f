"""Each figure's title, and a caption that speaks only of what that figure has."""

from evoctl.report import selection, trees, trends, worlds
from evoctl.report.data import ReportData
from evoctl.report.findings import left_out
from evoctl.report.fronts import Scatter

TITLES = {
    "traits": "Risk and traits",
    "curves": "Training curves",
    "genealogy": "Genealogy",
    "survivors": "Survivors' tree",
    "founders": "Muller plot",
    "front": "Pareto front",
    "selection": "Selection",
    "ecology": "Worlds told apart",
    "metrics": "Metrics",
}


def caption(figure: str, data: ReportData) -> str:
    sentences = _SENTENCES[figure](data)
    if data.marks and figure != "front":
        sentences[
            "Any upright dotted line marks the last generation before a fork, an era or a change of settings."
        ] = True
    return " ".join(sentence for sentence, holds in sentences.items() if holds and sentence)


def _traits(data: ReportData) -> dict[str, bool]:
    quantities = [data.quantity(column) for column in ["risk", *data.varying_traits][: trends.MAX_PANELS]]
    schedule = ": the schedule by which it was trained" if data.inherits_weights else ""
    return {
        "The blue line is the population's mean.": not data.strategic.all(),
        "In an evolution strategy the blue line is the centre.": bool(data.strategic.any()),
        f"The {data.goal.name} compares only within a generation, as each met other opponents.": bool(
            data.record.config.evaluation.opponents
        ),
        "For a log trait it is the geometric mean.": any(quantity.log for quantity in quantities),
        "The band runs from the 10th to the 90th percentile.": any(
            not quantity.labels and data.spread(quantity).has_band for quantity in quantities
        ),
        f"The red line runs through the winner's ancestors{schedule}.": (
            data.has_selection and not data.line_copies[1:].all()
        ),
        "Along a dotted red line, a model was copied unchanged, and not trained.": bool(
            data.has_selection and data.line_copies.any()
        ),
        "The star is the winner.": True,
        f"A cross marks a generation in which some diverged. {left_out(data.goal.name)}": bool(
            data.diverged.any()
        ),
        f"Of {len(data.traits)} traits, these are the {len(quantities) - 1} most surely selected.": (
            len(data.varying_traits) >= len(quantities)
        ),
    }


def _genealogy(data: ReportData) -> dict[str, bool]:
    window, donations = trees.around_the_winner(data)
    as_cells = window.rows > trees.MAX_DOTS
    return {
        f"Each {'cell' if as_cells else 'dot'} is an individual.": True,
        f"A {'white gap' if as_cells else 'cross'} is one that diverged or failed.": bool(
            data.diverged[window.ids].any()
        ),
        "Dark lines lead from parent to child into the last generation.": data.last > 0,
        "The red one leads to the winner.": len(data.line) > 1,
        donations.caption: True,
        "Blue lines part the islands, with island 0 at the bottom.": bool(data.shores),
        "Otherwise height has no meaning." if data.shores else "Height has no meaning.": True,
    }


def _survivors(data: ReportData) -> dict[str, bool]:
    return {
        "The same tree without the lines that died out.": True,
        "The winner's is shaded red.": len(data.line) > 1,
        "A cross is an individual that diverged or failed.": bool(data.diverged[data.pedigree.living].any()),
    }


def _founders(data: ReportData) -> dict[str, bool]:
    return {
        "Each band holds the descendants of one founder.": True,
        "From the dashed line on, all descend from one.": bool(data.pedigree.fixation()),
    }


def _front(data: ReportData) -> dict[str, bool]:
    points = Scatter.of(data)
    return {
        points.caption if points else "": True,
        f"These are the first {1 + trends.MAX_PANELS} of {len(data.objectives)} objectives.": (
            len(data.objectives) > 1 + trends.MAX_PANELS
        ),
    }


def _selection(data: ReportData) -> dict[str, bool]:
    return {
        "The Price term is the change that fitness leads one to expect among the drawn parents.": True,
        "A step from an evolution strategy's centre has none of these.": bool(data.strategic[:-1].any()),
        "z tests the draw against it.": bool(data.summary["risk"]["draws"]),
        "A trait can leave the grey band of plain drift by riding along with a winning line, which the "
        "verdicts above allow for.": any(
            data.summary["traits"][column.removeprefix("trait_")]["drift_sd"]
            for column in selection.drawn_traits(data)
        ),
    }


def _ecology(data: ReportData) -> dict[str, bool]:
    return {
        "A model merges two worlds when its predictions for them are within τ.": True,
        "Worlds merge by chains: if a is within τ of b, and b of c, all three are one class, however far a "
        "is from c.": True,
        "In a partition, commas join merged worlds and bars separate the classes.": True,
        "The table below spells out the legend's letters.": bool(worlds.short_names(data)),
    }


def _metrics(data: ReportData) -> dict[str, bool]:
    return {"The other metrics, by generation. The table below lists every one.": True}


_SENTENCES = {
    "traits": _traits,
    "genealogy": _genealogy,
    "survivors": _survivors,
    "founders": _founders,
    "front": _front,
    "selection": _selection,
    "ecology": _ecology,
    "metrics": _metrics,
}
