"""An individual's scores by case, for `selection.sharing`. They lie in its checkpoint, and last as long.

This reads them without torch, which the selection actor does not load.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from evo.errors import RunFailed, WorkerFault, is_mount_fault
from evo.storage.run import StoredRun, weights_of

TENSOR = "selection/scores"
DIGEST = "scores_sha256"


def digest(scores: NDArray[np.float64]) -> str:
    return hashlib.sha256(scores.tobytes()).hexdigest()


def read(run: StoredRun, row: Mapping[str, Any]) -> NDArray[np.float64]:
    name = weights_of(row)
    try:
        with run.store.fetched(name) as path, safe_open(path, "np") as file:
            scores: NDArray[np.float64] = file.get_tensor(TENSOR)
            if digest(scores) != (file.metadata() or {}).get(DIGEST):
                raise SafetensorError("they do not have the recorded hash")
    except (OSError, SafetensorError) as error:
        kind = WorkerFault if is_mount_fault(error) else RunFailed
        raise kind(f"the scores in {run.path / name} cannot be read: {error}. See `evoctl verify`") from error
    return scores
