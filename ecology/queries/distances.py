"""Queries about how far apart worlds are."""

from typing import Literal

from pydantic import Field

from ecology import geometry
from ecology.decomposition import cell_masses, js_between
from ecology.divergence import pairwise_hellinger, pairwise_js
from ecology.model import Ecology, varied, world_indices
from ecology.partitions import named
from ecology.queries.base import (
    MAX_LISTED,
    STEP_WORK,
    VALUE_WORK,
    Answer,
    Group,
    Query,
    Resampled,
    Whole,
    by_name,
    group_indices,
    pairs_work,
    row_size,
)


class JensenShannon(Resampled):
    """The Jensen-Shannon divergence among two or more worlds, weighted by their priors."""

    name = "js"
    between: list[Group] = Field(
        min_length=2,
        max_length=MAX_LISTED,
        fail_fast=True,
        description="Two or more worlds. A group such as a,b is their mixture.",
    )

    def work(self, ecology: Ecology) -> float:
        tables = sum(len(group_indices(ecology, group)) for group in self.between)
        return (tables * (3 * row_size(ecology) + STEP_WORK)) * self.passes() + VALUE_WORK * len(
            ecology.contexts
        )

    def answer(self, ecology: Ecology) -> Answer:
        groups = [group_indices(ecology, group) for group in self.between]
        js, by_context = js_between(ecology, groups)
        masses, names = cell_masses(ecology, groups), named(ecology, groups)
        answer = {
            "between": names,
            "weights": masses / masses.sum(),
            "js": js,
            "by_context": by_name(ecology.contexts, by_context),
        }
        if not self.resamples:
            return answer
        # Only the worlds compared are drawn again.
        involved = varied(
            ecology, [ecology.worlds[w] for w in sorted({w for group in groups for w in group})]
        )
        groups, pool = [world_indices(involved, group) for group in names], list(range(len(involved.worlds)))
        return answer | self.sampling(involved, lambda sample: js_between(sample, groups)[0], [pool])


class Distances(Query):
    """The distance between every two worlds, and the least of them: the separation margin."""

    name = "distances"
    measure: Literal["hellinger", "js"] = Field(
        "hellinger", description="hellinger for the task distance σ², or js, weighted by the priors."
    )

    def work(self, ecology: Ecology) -> float:
        return pairs_work(ecology) + VALUE_WORK * len(ecology.worlds) ** 2

    def answer(self, ecology: Ecology) -> Answer:
        if self.measure == "js":
            distances = pairwise_js(ecology.probs, ecology.context_weights, ecology.prior)
        else:
            distances = pairwise_hellinger(ecology.probs, ecology.context_weights)
        return {
            "worlds": ecology.worlds,
            "measure": self.measure,
            "margin": geometry.separation_margin(distances),
            "distances": distances,
        }


class Kernel(Query):
    """The ecology kernel, its embedding of the worlds, and their nearest neighbours."""

    name = "kernel"
    k: Whole = Field(1, ge=1, description="The number of neighbours.")

    def work(self, ecology: Ecology) -> float:
        worlds = len(ecology.worlds)
        return pairs_work(ecology) + 3 * VALUE_WORK * worlds**2 + worlds**3 / 20

    def answer(self, ecology: Ecology) -> Answer:
        distances = pairwise_hellinger(ecology.probs, ecology.context_weights)
        gram = geometry.kernel(distances, ecology.prior)
        eigenvalues, points = geometry.embedding(gram)
        nearest, margin = geometry.neighbourhoods(distances, self.k)
        return {
            "worlds": ecology.worlds,
            "rank": len(eigenvalues),
            "eigenvalues": eigenvalues,
            "neighbourhood_margin": margin,
            "neighbours": by_name(ecology.worlds, named(ecology, nearest)),
            "kernel": gram,
            "embedding": points,
        }
