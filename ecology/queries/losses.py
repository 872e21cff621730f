"""Queries about the loss of a partition, and about the samples that it takes to learn a good one."""

import math
from typing import Annotated

from pydantic import Field

from ecology import certification
from ecology.decomposition import bayes_decoder, decoding_gap, decompose
from ecology.documents import Number, Table
from ecology.errors import InputError
from ecology.lattice import MAX_ENUMERATED_WORLDS
from ecology.model import Ecology, distributions
from ecology.partitions import Cells, format_partition, named, ordered, resolve
from ecology.queries.base import (
    MAX_LISTED,
    VALUE_WORK,
    Answer,
    Beta,
    FromArray,
    NonNegative,
    PartitionArgument,
    Query,
    Resampled,
    by_name,
    enumeration_work,
    pairs_work,
    pass_work,
    row_size,
)


def losses(ecology: Ecology, cells: Cells, beta: float | None = None, *, detail: bool = False) -> Answer:
    parts = decompose(ecology, cells)
    answer: Answer = {
        "partition": named(ecology, cells),
        "floor": parts.floor,
        "loss": parts.loss,
        "excess": parts.excess,
        "complexity": parts.complexity,
    }
    if beta is not None:
        answer["objective"] = parts.loss + beta * parts.complexity
    if detail:
        answer |= {"by_cell": parts.by_cell, "by_context": by_name(ecology.contexts, parts.by_context)}
    return answer


class Excess(Resampled):
    """The loss of a partition, as the entropy floor plus the Jensen-Shannon excess."""

    name = "excess"
    partition: PartitionArgument
    beta: Beta = None

    def work(self, ecology: Ecology) -> float:
        return pass_work(ecology) * self.passes()

    def answer(self, ecology: Ecology) -> Answer:
        cells = resolve(ecology, self.partition)
        return losses(ecology, cells, self.beta, detail=True) | self.sampling(
            ecology, lambda sample: decompose(sample, cells).excess, cells
        )


class Decoder(Query):
    """The Bayes-optimal decoder of a partition, by cell, context and token, and its loss."""

    name = "decoder"
    partition: PartitionArgument

    def work(self, ecology: Ecology) -> float:
        return 2 * pass_work(ecology) + VALUE_WORK * len(resolve(ecology, self.partition)) * row_size(ecology)

    def answer(self, ecology: Ecology) -> Answer:
        cells = resolve(ecology, self.partition)
        table = {
            "contexts": ecology.contexts,
            "tokens": ecology.tokens,
            "decoder": bayes_decoder(ecology, cells),
        }
        return losses(ecology, cells) | table


class DecodingGap(Query):
    """A given decoder's loss, as floor plus excess plus its gap to the best decoder."""

    name = "decoding-gap"
    partition: PartitionArgument
    decoder: Annotated[Table, FromArray] = Field(description="Probabilities as [cell][context][token].")

    def work(self, ecology: Ecology) -> float:
        return 5 * pass_work(ecology)

    def answer(self, ecology: Ecology) -> Answer:
        cells = resolve(ecology, self.partition)
        names = [format_partition([cell]) for cell in named(ecology, cells)]
        axes = [("cell", names), ("context", ecology.contexts), ("token", ecology.tokens)]
        gap = decoding_gap(ecology, cells, distributions("decoder", self.decoder, axes)[0])
        best = losses(ecology, cells)
        return best | {"loss": best["loss"] + gap, "gap": gap}


class SampleSize(Query):
    """How many samples certify that the best-fitting partition is veridical."""

    name = "sample-size"
    failure: Number = Field(0.05, gt=0, lt=1, description="The chance that the certificate is wrong.")
    optimization_error: NonNegative = Field(
        0.0, description="How far the learner may be from the least loss."
    )
    beta0: NonNegative = Field(0.0, le=1e100, description="The entropic prior's strength; 0 is uniform.")
    partitions: (
        Annotated[list[PartitionArgument], Field(min_length=1, max_length=MAX_LISTED, fail_fast=True)] | None
    ) = Field(None, description="The learner's partitions; by default all.")

    def work(self, ecology: Ecology) -> float:
        if self.partitions is not None:
            return 3 * len(self.partitions) * pass_work(ecology)
        if self.beta0 == 0:
            return pairs_work(ecology) + pass_work(ecology)
        if len(ecology.worlds) > MAX_ENUMERATED_WORLDS:
            raise InputError(
                f"An entropic prior on all partitions is limited to {MAX_ENUMERATED_WORLDS} worlds; "
                f"there are {len(ecology.worlds):,}. Choose some with `worlds`, or list the `partitions`."
            )
        return enumeration_work(ecology)

    def answer(self, ecology: Ecology) -> Answer:
        if self.partitions is None:
            terms = certification.of_all_partitions(ecology, self.failure, self.beta0)
        else:
            spelt = (ordered(resolve(ecology, partition)) for partition in self.partitions)
            distinct = list({str(cells): cells for cells in spelt}.values())
            terms = certification.of_partitions(ecology, distinct, self.failure, self.beta0)
        samples = terms.samples(self.optimization_error)
        return {
            "samples": math.ceil(samples) if samples < 2**53 else samples,
            "gap": terms.gap,
            "loss_bound": terms.loss_bound,
            "log_partitions": terms.log_partitions,
        }
