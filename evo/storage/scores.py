"""An individual's scores by case, for `selection.sharing`. They lie in its checkpoint, and last as long.

This reads them without torch, which the selection actor does not load.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from evo.errors import RunFailed
from evo.storage import weight_files
from evo.storage.hashes import SCORES, SCORES_DIGEST, DamagedCheckpoint, sha256_of
from evo.storage.individuals import Row
from evo.storage.run import StoredRun
from evo.storage.stack_files import reading

Scores = NDArray[np.float64]


def read(run: StoredRun, rows: Sequence[Row]) -> list[Scores]:
    """Return the scores of some individuals of one generation."""

    def of_own_file(name: str) -> Scores:
        with run.store.fetched(name) as path, reading(path, run.path / name), safe_open(path, "np") as file:
            scores: Scores = file.get_tensor(SCORES)
            if sha256_of(scores) != (file.metadata() or {}).get(SCORES_DIGEST):
                raise ValueError("they do not have the recorded hash")
        return scores

    def of_row(row: Row) -> Scores:
        found = finder.find(row)
        if isinstance(found, str):
            return of_own_file(found)
        file, index = found
        if file.layout.scores is None:
            raise DamagedCheckpoint(f"individual {row['id']} has none")
        return file.rows[index, file.layout.scores.start : file.layout.scores.end].view(np.float64)

    finder = weight_files.Finder(run)
    try:
        return list(map(of_row, rows))
    except DamagedCheckpoint as error:
        raise RunFailed(f"the scores cannot be read: {error}. See `evoctl verify`") from error
