"""Whether this machine can work on a run."""

import os
import uuid
from pathlib import Path

from ecology import InputError
from evo.errors import RunFailed
from evo.locations import located
from evo.storage.backends.folder_writer import epoch_folder
from evo.storage.backends.keeper import WRITERS
from evo.storage.stores import open_store


def access_fault(run: str, epoch: int) -> str | None:
    """What stands in the way, as the rest of a sentence about the machine."""
    if isinstance(location := located(run), Path):
        folder = epoch_folder(location, epoch)
        if not os.access(folder, os.F_OK):
            return f"does not see {run}: a run needs a bucket, or a file system that all nodes share"
        return None if os.access(folder, os.W_OK) else f"may not write in {run}"
    try:
        store = open_store(location)
        if store.keeper().status().epoch < epoch:
            return f"does not see {run}: its variables name another server than the driver's"
        store.put(probe := f"{WRITERS}/probe-{uuid.uuid4().hex}", b"")
        store.remove(probe)
    except (InputError, RunFailed) as error:
        return f"cannot work on the run: {error}"
    return None
