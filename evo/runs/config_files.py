"""Reading TOML within limits, so that no file can take all the memory or the stack."""

import re
import tomllib
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ecology import InputError
from ecology.text import bounded_bytes, decoded

MAX_BYTES = 2**20
MAX_DEPTH = 50
TOO_DEEP = f"a config is limited to tables and lists that are nested {MAX_DEPTH} deep"
# The parser needs memory in the square of a key's parts.
_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+"""
_LONG_KEY = re.compile(rf"(?m)(?:^|[{{,])[ \t\[]*+(?:{_PART}){{{2 * MAX_DEPTH}}}")


def read_config(path: Path, name: str) -> dict[str, Any]:
    try:
        raw = bounded_bytes(path, MAX_BYTES, "a config")
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from error
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    text = decoded(raw, name, "utf-8", "save it as UTF-8, as TOML requires")
    try:
        return parsed(unicodedata.normalize("NFC", re.sub("\r\n?", "\n", text)))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{name} is not valid TOML: {error}") from error


def parsed(text: str) -> dict[str, Any]:
    """Raises InputError past the limit of depth, and else what `tomllib` does."""
    if _LONG_KEY.search(text):
        raise InputError(TOO_DEEP)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InputError(TOO_DEEP) from None
    except tomllib.TOMLDecodeError:
        raise
    except ValueError as error:  # An integer of thousands of digits.
        raise tomllib.TOMLDecodeError(str(error)) from None


def check_depth(value: object, room: int = MAX_DEPTH) -> None:
    if room < 0:
        raise InputError(TOO_DEEP)
    for part in (
        value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    ):
        check_depth(part, room - 1)
