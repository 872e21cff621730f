"""How many lineage actors a cluster has room for."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ecology import InputError
from evo.config import Config

Node = Mapping[str, Any]
"""An entry of `ray.nodes()`."""


@dataclass(frozen=True)
class Demand:
    """What each lineage actor asks Ray for. It is fixed at the start: no moving from GPUs to CPUs."""

    resource: str
    amount: float
    workers: int | None
    """How many, or None for as many as there is room for."""

    @classmethod
    def of(cls, config: Config, workers: int | None, nodes: Sequence[Node]) -> Self:
        """Raise InputError if the cluster has no room for it."""
        resources = config.resources
        if resources.device == "cuda" and not resources.gpus_per_worker:
            raise InputError('resources.device is "cuda", but resources.gpus_per_worker is 0')
        has_gpus = any(node["Resources"].get("GPU") for node in nodes)
        workers = workers and min(workers, config.population.size)
        if resources.gpus_per_worker and (has_gpus or resources.device == "cuda"):
            demand, setting = cls("GPU", resources.gpus_per_worker, workers), "gpus_per_worker"
        else:
            demand, setting = cls("CPU", resources.threads, workers), "threads"
        if (room := demand.room(nodes)) < (workers or 1):
            total = sum(node["Resources"].get(demand.resource, 0) for node in nodes)
            raise InputError(
                f"the cluster has {total:g} {demand.resource}s, which is room for {room} workers of {demand} "
                f"(resources.{setting}), and this run needs {workers or 1}"
            )
        return demand

    def room(self, nodes: Sequence[Node]) -> int:
        held = [node["Resources"].get(self.resource, 0) for node in nodes]
        if self.resource == "GPU":  # A fraction lies within one GPU.
            return int(sum(held)) * math.floor(round(1 / self.amount, 6))
        return sum(int(cpus // self.amount) for cpus in held)

    @property
    def options(self) -> dict[str, float]:
        # A GPU is the scarce thing: its worker should not wait for a core.
        return (
            {"num_cpus": 0, "num_gpus": self.amount} if self.resource == "GPU" else {"num_cpus": self.amount}
        )

    def __str__(self) -> str:
        return f"{self.amount:g} {self.resource}"


def live_nodes() -> list[Node]:
    return [node for node in ray.nodes() if node["Alive"]]


def beside_caller() -> NodeAffinitySchedulingStrategy:
    """An actor that is of no use without its caller gains nothing from a node that can be lost separately."""
    return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
