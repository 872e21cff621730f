"""The secrets in `[task]`. A stored config has stars in their place, and each start is given them anew.

A secret is a value of one of pydantic's secret types, or the password or a token within a URL.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, get_args, get_origin
from urllib.parse import unquote

from pydantic import BaseModel, Secret, SecretBytes, SecretStr

from ecology import InputError
from evo.config import Config
from evo.settings import fields_by_key

Secrets = dict[str, Any]
"""The whole values that have a secret in them, by the name of the variable that can give each."""

STARS = "*" * 10
_IN_URL = re.compile(
    r"(?P<before>://[^/\s:@]*:(?=[^/\s]*@)"
    r"|[?&;][\w.-]*?(?:token|api[_-]?key|secret|password|pwd|signature|\bsig)=)"
    r"(?P<secret>(?<=:)[^/\s]+(?=@)|[^&;#\s]+)",
    re.IGNORECASE,
)
_TELLING_LENGTH = 8
"""A shorter secret may well be a part of an innocent text."""

_by_run: dict[str, Secrets] = {}
_seen: set[str] = set()
"""The secret parts of all values that this process has met."""


def hidden(settings: type[BaseModel], task: Mapping[str, Any]) -> tuple[dict[str, Any], Secrets]:
    """Return the table with stars in place of its secrets, and those."""
    secrets: Secrets = {}

    def hide(key: str, value: Any, starred: Any) -> Any:
        if value != starred:
            secrets[variable(key)] = value
        return starred

    return _mapped(hide, settings, task, "task"), secrets


def revealed(
    settings: type[BaseModel], task: Mapping[str, Any], secrets: Secrets, *, are_needed: bool = True
) -> dict[str, Any]:
    """Return the table with its secrets, from `secrets` or else from the environment. Raises InputError."""

    def reveal(key: str, value: Any, starred: Any) -> Any:
        if value != starred:
            return value
        for given in (secrets.get(name := variable(key)), os.environ.get(name)):
            if given and _starred(given, is_whole=starred == STARS) == starred:
                return given
        if are_needed:
            what = key if starred == STARS else f"the secret in {key}, {starred}"
            raise InputError(f"a run does not store {what}: give that value with --set {key}=…, or in {name}")
        return value

    mapped: dict[str, Any] = _mapped(reveal, settings, task, "task")
    return mapped


def with_secrets(
    config: Config, settings: type[BaseModel], secrets: Secrets, *, are_needed: bool = True
) -> Config:
    """Return the config as an organism gets it. It must not be stored."""
    task = revealed(settings, config.task, secrets, are_needed=are_needed)
    return config.model_copy(update={"task": task})


def variable(key: str) -> str:
    return "EVO_" + re.sub(r"\W", "_", key).upper()


def of_run(run_id: str) -> Secrets:
    """Return what this process has been given for a run."""
    return dict(_by_run.get(run_id, {}))


def of_all_runs() -> dict[str, Secrets]:
    return dict(_by_run)


def remember(run_id: str, secrets: Secrets) -> None:
    _by_run[run_id] = of_run(run_id) | secrets


def scrubbed(message: str) -> str:
    for secret in sorted(_seen, key=len, reverse=True):
        pattern = re.escape(secret)
        message = re.sub(pattern if len(secret) >= _TELLING_LENGTH else rf"\b{pattern}\b", STARS, message)
    return message


def is_in(text: str) -> bool:
    """Return whether this text gives a secret away."""
    return text in _seen or any(len(secret) >= _TELLING_LENGTH and secret in text for secret in _seen)


def is_in_url(text: str) -> bool:
    return bool(_secret_parts(text))


def _mapped(change: Callable[[str, Any, Any], Any], annotation: Any, value: Any, key: str) -> Any:
    """Replace each value that has a place for a secret by `change(its key, it, it with stars)`."""
    kinds = list(_classes(annotation))
    if isinstance(value, Mapping):
        models = [kind for kind in kinds if issubclass(kind, BaseModel)]
        fields = {name: field for model in models for name, field in fields_by_key(model).items()}
        return {
            name: _mapped(
                change, fields[name].annotation if name in fields else annotation, item, f"{key}.{name}"
            )
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [_mapped(change, annotation, item, f"{key}.{index}") for index, item in enumerate(value)]
    is_whole = any(issubclass(kind, Secret | SecretStr | SecretBytes) for kind in kinds)
    if value in (None, "") or not (is_whole or (isinstance(value, str) and is_in_url(value))):
        return value
    return change(key, value, _starred(value, is_whole=is_whole))


def _classes(annotation: Any) -> Iterator[type]:
    if isinstance(kind := get_origin(annotation) or annotation, type):
        yield kind
    for argument in get_args(annotation):
        yield from _classes(argument)


def _secret_parts(text: str) -> list[str]:
    return [found["secret"] for found in _IN_URL.finditer(text)] if re.match(r"\S+://", text) else []


def _starred(value: Any, *, is_whole: bool) -> str:
    parts = [*_secret_parts(text := str(value)), *([text] if is_whole else [])]
    _seen.update({*parts, *map(unquote, parts)} - {STARS})
    return STARS if is_whole else _IN_URL.sub(rf"\g<before>{STARS}", text)
