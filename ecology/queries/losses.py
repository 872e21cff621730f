"""Queries about the loss of one partition."""

from ecology.decomposition import decompose
from ecology.model import Ecology
from ecology.partitions import named, resolve
from ecology.queries.base import Answer, PartitionArgument, Query, pass_work


class Excess(Query):
    """The loss of a partition, as the entropy floor plus the Jensen-Shannon excess."""

    name = "excess"
    partition: PartitionArgument

    def work(self, ecology: Ecology) -> float:
        return pass_work(ecology)

    def answer(self, ecology: Ecology) -> Answer:
        cells = resolve(ecology, self.partition)
        parts = decompose(ecology, cells)
        return {
            "partition": named(ecology, cells),
            "floor": parts.floor,
            "loss": parts.loss,
            "excess": parts.excess,
            "complexity": parts.complexity,
        }
