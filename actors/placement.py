"""How many lineage actors a cluster has room for."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import ray
from ray._private.state import state
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ecology import InputError
from evo.config import Config

Node = Mapping[str, Any]
"""An entry of `ray.nodes()`."""
WorkerCount = int | tuple[int, int] | None
"""A number; the least and the most; or None for as many as there is room for."""
_UNLIMITED = 10_000


@dataclass(frozen=True)
class Demand:
    """What each lineage actor asks Ray for. It is fixed at the start: no moving from GPUs to CPUs."""

    resource: str
    amount: float
    workers: int | None
    """How many at most, or None for as many as there is room for."""
    least: int | None = None
    """With how many it starts, if it does not wait for all."""

    @classmethod
    def of(cls, config: Config, workers: WorkerCount, nodes: Sequence[Node]) -> Self:
        """Raise InputError if the cluster has no room for it, and is not known or meant to grow."""
        resources, size = config.resources, config.population.size
        if resources.device == "cuda" and not resources.gpus_per_worker:
            raise InputError('resources.device is "cuda", but resources.gpus_per_worker is 0')
        possible = possible_nodes()
        has_gpus = any(node["Resources"].get("GPU") for node in (*nodes, *possible))
        least, most = workers if isinstance(workers, tuple) else (None, workers)
        counts = most and min(most, size), least and min(least, size)
        if resources.gpus_per_worker and (has_gpus or resources.device == "cuda"):
            demand, setting = cls("GPU", resources.gpus_per_worker, *counts), "gpus_per_worker"
        else:
            demand, setting = cls("CPU", resources.threads, *counts), "threads"
        # Not every autoscaler says what it can add, so MIN:MAX is taken at its word where none does.
        if (room := demand.eventual_room(nodes)) < demand.needed and (least is None or possible):
            has = "can have" if possible else "has"
            total = max(
                sum(n["Resources"].get(demand.resource, 0) for n in some) for some in (nodes, possible)
            )
            raise InputError(
                f"the cluster {has} {total:g} {demand.resource}s, which is room "
                f"for {room} workers of {demand} (resources.{setting}), and this run needs {demand.needed}"
            )
        return demand

    @property
    def needed(self) -> int:
        """To begin."""
        return (self.workers if self.least is None else self.least) or 1

    def eventual_room(self, nodes: Sequence[Node]) -> int:
        return max(self.room(nodes), self.room(possible_nodes()))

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


def possible_nodes() -> list[Node]:
    """The resources of all that the cluster's autoscaler could run at once, if it says."""
    groups = getattr(state.get_cluster_config(), "node_group_configs", ())
    return [
        {"Resources": dict(group.resources)}
        for group in groups
        for _ in range(_UNLIMITED if group.max_count < 0 else min(group.max_count, _UNLIMITED))
    ]


def private_cpus(config: Config, workers: WorkerCount) -> int | None:
    """What a Ray of the run's own must declare. It has no autoscaler, so a range takes the cores."""
    threads = config.resources.threads
    if isinstance(workers, tuple):
        workers = max(workers[0], min(workers[1], (os.cpu_count() or 1) // threads), 1)
    return workers and min(workers, config.population.size) * threads


def beside_caller() -> NodeAffinitySchedulingStrategy:
    """An actor that is of no use without its caller gains nothing from a node that can be lost separately."""
    return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
