"""The ecology actor: exact queries on one ecology, for the selection actor or for anybody on the cluster."""

from collections.abc import Sequence
from typing import Any

import ecology
from actors.watch import Monitored, remote


@remote(num_cpus=0, max_concurrency=2)
class EcologyActor(Monitored):
    def __init__(self, worlds: ecology.Ecology) -> None:
        self._ecology = worlds
        self.beat()

    def query(self, name: str, **arguments: Any) -> Any:
        """As `ecology.query`."""
        return ecology.query(self._ecology, name, **arguments)

    def excesses(self, partitions: Sequence[str]) -> list[float]:
        return [ecology.excess(self._ecology, partition).excess for partition in partitions]
