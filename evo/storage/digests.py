"""digests.json: the SHA-256 of each file of a run that has no checksum of its own, such as its data and code.

They are grouped by part, which is a top-level name of the run.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from evo.storage.store import Store

DIGESTS = "digests.json"

Digests = dict[str, str]
"""The hashes of a part's files, by their names in the run."""


def of_stored(store: Store, part: str) -> Digests:
    """Hash the files of a part as they are now. Python's caches are left out."""
    root, digests = store.local(part), {}
    for path in sorted([root, *root.rglob("*")]):
        name = Path(part, path.relative_to(root))
        if path.is_file() and "__pycache__" not in name.parts:
            with path.open("rb") as file:
                digests[name.as_posix()] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


def of_contents(files: Mapping[str, bytes]) -> Digests:
    return {name: hashlib.sha256(contents).hexdigest() for name, contents in files.items()}


def encoded(parts: Mapping[str, Digests]) -> bytes:
    return json.dumps(parts, indent=2, sort_keys=True).encode()


def differences(recorded: Digests, found: Digests) -> dict[str, str]:
    """Return what is wrong with each file that is not as it was recorded. Added files are no damage."""
    return {
        name: "is damaged: it has changed since it was stored" if name in found else "is missing"
        for name, sha256 in recorded.items()
        if found.get(name) != sha256
    }
