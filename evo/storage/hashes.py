"""The hashes that a checkpoint records of itself. They need only its bytes, and so no torch."""

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from evo.errors import RunFailed

OPTIMIZER = "optimizer/"
"""How a file begins the names of the tensors that are only handed on."""
SCORES = "selection/scores"
SCORES_DIGEST = "scores_sha256"

Raw = Mapping[str, tuple[str, Any]]
"""By name: a tensor's type and shape as in "float32[2, 3]", and a buffer with its bytes."""


class DamagedCheckpoint(RunFailed):
    pass


@dataclass(frozen=True)
class Shared:
    """The tensors that a checkpoint takes from a shared file."""

    sha256: str
    """The hash of that file, which may hold more tensors."""
    digests: Mapping[str, str]
    """Each tensor's type, shape and hash, by name."""

    def only(self, names: Collection[str]) -> "Shared | None":
        kept = {name: digest for name, digest in self.digests.items() if name in names}
        return replace(self, digests=kept) if kept else None


def sha256_of(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()


def frozen_digests(tensors: Raw, frozen: Collection[str], shared: Shared | None) -> dict[str, str]:
    """Return the digests of the frozen tensors, wherever they lie."""
    own = {name: f"{tensors[name][0]} {sha256_of(tensors[name][1])}" for name in sorted(frozen)}
    return {**(shared.digests if shared else {}), **own}


def tensors_sha256(tensors: Raw, digests: Mapping[str, str]) -> str:
    """Hash tensors with their names, types and shapes. Those with a digest enter by that."""
    whole = hashlib.sha256()
    for name in sorted({*tensors, *digests}):
        if name in digests:
            whole.update(f"{name} {digests[name]}\n".encode())
        else:
            described, data = tensors[name]
            whole.update(f"{name} {described}\n".encode())
            whole.update(data)
    return whole.hexdigest()


def metadata(
    weights_sha256: str, optimizer: Raw, scores: Any, frozen: Collection[str], shared: Shared | None
) -> dict[str, str]:
    """Return the metadata of an individual's own file."""
    fields = {"weights_sha256": weights_sha256, "optimizer_sha256": tensors_sha256(optimizer, {})}
    if scores is not None:
        fields[SCORES_DIGEST] = sha256_of(scores)
    if frozen:
        fields["frozen"] = json.dumps(sorted(frozen))
    if shared:
        fields["shared"] = json.dumps(asdict(shared), sort_keys=True)
    return fields
