"""Reading a user's file within a limit, and turning its bytes into text."""

from collections.abc import Callable
from pathlib import Path

from ecology.errors import InputError


class NotText(InputError):
    """The bytes fit no text encoding."""


def bounded_bytes(path: Path, most: int, kind: str) -> bytes:
    """Raises InputError past `most` bytes. `kind` is what the file should be, as in "a config"."""
    too_large = InputError(f"the file is past the limit of {most // 2**20} MiB for {kind}")
    if path.stat().st_size > most:
        raise too_large
    with path.open("rb") as file:  # A pipe has no size.
        if len(raw := file.read(most + 1)) > most:
            raise too_large
    return raw


def decoded(
    raw: bytes,
    name: str,
    encoding: str | None = None,
    *,
    remedy: str,
    warn: Callable[[str], None],
    default: str | None = None,
    is_prose: bool = False,
) -> str:
    """The text without a byte order mark. Messages say `name`, and `remedy` for how to set the encoding.

    The encoding is detected unless given. Bytes that look like no text are in the `default`, if there is one.
    """
    import chardet  # Here, so that a JSON ecology does not wait for it.

    if raw and not encoding:
        # A few names fit old Macs', DOS's or the Baltic code page as well as any. Prose tells them apart.
        era = chardet.EncodingEra
        eras = era.MODERN_WEB | era.LEGACY_ISO | era.LEGACY_MAC | era.DOS if is_prose else era.MODERN_WEB
        unlikely = None if is_prose else ["cp1257"]
        found = chardet.detect(raw, max_bytes=len(raw) + 1, encoding_era=eras, exclude_encodings=unlikely)
        encoding = found["encoding"] or default
        if encoding is None:
            raise NotText(f"{name} is not a text file")
        if cause := not encoding.lower().startswith("utf") and _not_utf_8(raw):
            warn(f"{name} is not UTF-8 ({cause}), and was read as {encoding}, which is a guess: {remedy}")
    try:
        return raw.decode(encoding or "utf-8").removeprefix("\ufeff")
    except LookupError as error:
        raise InputError(f"there is no text encoding called {encoding!r}") from error
    except UnicodeError as error:
        raise InputError(f"{name} is not valid {encoding} ({error}): {remedy}") from error


def _not_utf_8(raw: bytes) -> str | None:
    """The first byte that is out of place. It is often the only one."""
    try:
        raw.decode()
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        return f"from the byte {raw[error.start]:#x} in line {line}"
    return None
