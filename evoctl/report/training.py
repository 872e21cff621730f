"""The curves that training logged along an individual's line, as the report and the page show them."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from ecology import InputError
from evo.genealogy.queries import Genealogy
from evo.genealogy.statistics import Floats
from evoctl.report.curves import MAX_POINTS, clipped

_MOST_CURVES = 12


@dataclass(frozen=True)
class Training:
    note: str = ""
    """What the curves are, or why there are none to show. It is empty if nothing was logged."""
    axis: str = "step"
    curves: list[tuple[str, Floats, Floats]] = field(default_factory=list)
    """Each one's name, its places on the axis, and its values, with NaN for those that are not finite."""

    @classmethod
    def of(cls, genealogy: Genealogy, individual: int) -> Self:
        try:
            line = genealogy.line_curves(individual, MAX_POINTS)
        except InputError as error:  # The rest of a report or a page does not depend on them.
            return cls(f"The training curves cannot be shown: {error}.")
        if not line.series:
            return cls()
        axis, along = line.axis
        curves = [
            (name, along[logged].astype(float), clipped(np.where(np.isfinite(values), values, np.nan)))
            for name, (logged, values) in list(line.series.items())[:_MOST_CURVES]
        ]
        record, born = genealogy.record, np.unique(line.generations[line.generations > 0]).tolist()
        sentences = {
            f"What training logged along the line of individual {individual}, from its founder on.": True,
            "Each point is the mean of neighbouring ones.": len(line.steps) < line.stored,
            "Where children inherit no weights, each generation's part is another model's.": any(
                record.settings_at(number).config.population.inherit != "weights" for number in born
            ),
            "A value that is not finite leaves a gap.": any(np.isnan(values).any() for *_, values in curves),
            f"These are the first {len(curves)} of {len(line.series)}; `evoctl curves` has all.": (
                len(curves) < len(line.series)
            ),
        }
        return cls(" ".join(sentence for sentence, holds in sentences.items() if holds), axis, curves)
