"""Writing a file that a user asked for, so that it is never seen by halves."""

import os
import re
import uuid
from collections.abc import Iterable
from pathlib import Path

from ecology.errors import InputError


def write_whole(path: Path, pieces: Iterable[bytes]) -> None:
    """Create or replace a file in one rename. A pipe or a device is written as it is."""
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", str(path)) and not Path(path.parts[0]).exists():
        raise InputError(f"this file can only be written to a local path, not to {path.parts[0]}//")
    target = path.resolve()
    in_place = path.exists() and not path.is_file()
    draft = path if in_place else target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.writelines(pieces)
                if not in_place:
                    file.flush()
                    os.fsync(file.fileno())
            if not in_place:
                draft.replace(target)
        finally:
            if not in_place:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error
