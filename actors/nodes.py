"""Checking that a node can work on a run: it has the driver's code, and it sees the run folder."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from actors.placement import Node, live_nodes
from actors.watch import PULSE_SECONDS, Lost, Reference, ready, remote, result
from ecology import InputError
from evo.storage.writer import Writer

_ANSWER_SECONDS = 120


def _inspector() -> Callable[[str], tuple[str | None, bool, bool]]:
    """An inner function is sent whole, so it also runs on a node that lacks the product."""

    def inspect(desk: str) -> tuple[str | None, bool, bool]:
        import hashlib
        import os
        from importlib.metadata import PackageNotFoundError, version
        from importlib.util import find_spec
        from pathlib import Path

        digest, release = hashlib.sha256(), None
        found = [spec.origin for spec in map(find_spec, ("ecology", "evo", "actors")) if spec and spec.origin]
        for origin in found:
            for source in sorted(Path(origin).parent.rglob("*.py")):
                digest.update(source.read_bytes())
        try:
            if len(found) == 3:
                release = f"{version('evo-ecology')} (code {digest.hexdigest()[:8]})"
        except PackageNotFoundError:
            pass
        return release, Path(desk).is_dir(), os.access(desk, os.W_OK)

    return inspect


@dataclass
class Vetting:
    """What is known of the cluster's nodes, by id."""

    release: str | None
    """The driver's."""
    sound: set[str] = field(default_factory=set)
    faulty: dict[str, str] = field(default_factory=dict)
    _asked: dict[str, Reference] = field(default_factory=dict)

    @property
    def settled(self) -> bool:
        return not self._asked

    def advance(self, writer: Writer, nodes: list[Node]) -> list[str]:
        """Ask new nodes, and take in their answers without waiting. Returns the faults that are new."""
        faults = []
        self._asked = {
            node["NodeID"]: self._asked[node["NodeID"]] for node in nodes if node["NodeID"] in self._asked
        }
        for node in nodes:
            key = node["NodeID"]
            if key in self.sound or key in self.faulty:
                continue
            if key not in self._asked:
                there = NodeAffinitySchedulingStrategy(key, soft=False)
                task = remote(num_cpus=0, max_retries=0, scheduling_strategy=there)(_inspector())
                self._asked[key] = task.remote(str(writer.desk))
            elif ready(self._asked[key]):
                try:
                    fault = self._fault(writer, *result(self._asked.pop(key)))
                except Lost:
                    continue  # It is asked again if it is still alive.
                if fault:
                    self.faulty[key] = f"{_named(node)} {fault}"
                    faults.append(self.faulty[key])
                else:
                    self.sound.add(key)
        return faults

    def _fault(self, writer: Writer, release: str | None, sees: bool, writes: bool) -> str | None:
        if release != self.release:
            found = f"evo-ecology {release}" if release else "no evo-ecology"
            return f"has {found}, and the driver has {self.release}"
        if not sees:
            return f"does not see {writer.run.path}: a run needs a file system that all nodes share"
        return None if writes else f"may not write in {writer.run.path}"


def vetted(writer: Writer) -> Vetting:
    """Check every node, and raise InputError for those that are unfit."""
    vetting = Vetting(_inspector()(str(writer.desk))[0], {ray.get_runtime_context().get_node_id()})
    deadline = time.monotonic() + _ANSWER_SECONDS
    while waiting := [n for n in live_nodes() if n["NodeID"] not in vetting.sound | vetting.faulty.keys()]:
        if time.monotonic() > deadline:
            raise InputError(f"{_named(waiting[0])} has not answered in {_ANSWER_SECONDS} s")
        vetting.advance(writer, waiting)
        time.sleep(PULSE_SECONDS / 5)
    if faults := list(vetting.faulty.values()):
        more = f"; {len(faults) - 1} more of the nodes cannot be used either" * (len(faults) > 1)
        raise InputError(faults[0] + more)
    return Vetting(vetting.release, vetting.sound)


def _named(node: Node) -> str:
    return f"the node {node['NodeManagerHostname']} ({node['NodeManagerAddress']}, {node['NodeID'][:8]})"
