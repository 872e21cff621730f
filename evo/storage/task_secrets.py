"""The secrets in `[task]`. A stored config has stars in their place, and each start is given them anew.

A secret is a value of one of pydantic's secret types, or the password or a token within a URL.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any, NewType, get_args, get_origin, get_type_hints
from urllib.parse import unquote

from pydantic import BaseModel, Secret, SecretBytes, SecretStr, ValidationError

from ecology import InputError
from evo.config import Config
from evo.settings import fields_by_key

Secrets = dict[str, Any]
"""The whole values that have a secret in them, by the name of the variable that can give each."""

STARS = "*" * 10
_SECRET_NAME = (
    r"(?:[\w.-]*(?:token|secret|passw(?:or)?d|pwd|signature|(?<!application_)credentials"
    r"|(?:api|access|account|auth|private|secret)[_-]?key)|key|key_id|sig|pass|auth)(?:_\d+)?"
)
"""What a secret is called. GOOGLE_APPLICATION_CREDENTIALS only names a file."""
# Each has what comes before the secret, and the secret.
_IN_URLS = (
    re.compile(r"(://[^/\s:@]*:)(?!\d*[/?#])(\S+?)(?=@[^@/\s]*(?:[/?#\s]|$))"),
    re.compile(r"(https?://)([^/\s:@?#]+)(?=@)"),
    re.compile(rf"(?i)([?&;]{_SECRET_NAME}=)([^&;#\s]+)"),
)
_TELLING_LENGTH = 8
"""A shorter secret may well be a part of an innocent text."""

_by_run: dict[str, Secrets] = {}
_seen: set[str] = set()
"""The secret parts of all values that `revealed` has returned in this process."""
_whole: set[str] = set()
"""Those values themselves."""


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
    """Return the table with its secrets, from `secrets` or else from the environment. Raises InputError.

    Every secret passes through here on its way to a user's code, so `scrubbed` and `is_in` learn of it here.
    """

    def reveal(key: str, value: Any, starred: Any) -> Any:
        if value != starred:
            return _noted(value, is_whole=starred == STARS)
        for given in (secrets.get(name := variable(key)), os.environ.get(name)):
            if given and _starred(given, is_whole=starred == STARS) == starred:
                return _noted(given, is_whole=starred == STARS)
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
    if not are_needed:
        try:
            settings.model_validate(task)
        except ValidationError:  # A validator refuses the stars, so this raises with the remedy.
            revealed(settings, config.task, secrets)
    return config.model_copy(update={"task": task})


def check_gone(settings: BaseModel, table: Mapping[str, Any]) -> None:
    """Raise InputError if a value that became a secret in `settings` stands in the table to be stored."""
    pending, secrets = [settings.model_dump(warnings=False)], set[str]()
    while pending:
        value: Any = pending.pop()
        if isinstance(value, SecretStr) and len(text := value.get_secret_value()) >= _TELLING_LENGTH:
            secrets.add(text)
        elif isinstance(value, dict | list | tuple | set):
            pending += value.values() if isinstance(value, dict) else value
    for key in (key for key, value in table.items() if any(secret in str(value) for secret in secrets)):
        raise InputError(
            f"task.{key} holds a secret, and would be stored: declare it as a pydantic.SecretStr"
        )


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
    return text in _whole or any(len(secret) >= _TELLING_LENGTH and secret in text for secret in _seen)


def is_in_url(text: str) -> bool:
    return bool(_secret_parts(text))


def names_a_secret(variable: str) -> bool:
    """Return whether a variable's name, or its last words, are those of a secret."""
    return bool(re.search(rf"(?i)(?:^|_){_SECRET_NAME}$", variable))


def _mapped(change: Callable[[str, Any, Any], Any], annotation: Any, value: Any, key: str) -> Any:
    """Replace each value that has a place for a secret by `change(its key, it, it with stars)`."""
    kinds = list(_classes(annotation))
    if isinstance(value, Mapping):
        members = {name: own for kind in kinds for name, own in _members(kind).items()}
        return {
            name: _mapped(change, members.get(name, annotation), item, f"{key}.{name}")
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [_mapped(change, annotation, item, f"{key}.{index}") for index, item in enumerate(value)]
    is_whole = any(issubclass(kind, Secret | SecretStr | SecretBytes) for kind in kinds)
    if value in (None, "") or not (is_whole or (isinstance(value, str) and is_in_url(value))):
        return value
    return change(key, value, _starred(value, is_whole=is_whole))


def _classes(annotation: Any, aliases: tuple[object, ...] = ()) -> Iterator[type]:
    if isinstance(kind := get_origin(annotation) or annotation, type):
        yield kind
    for argument in get_args(annotation):
        yield from _classes(argument, aliases)
    if isinstance(annotation, NewType):
        yield from _classes(annotation.__supertype__)
    elif type(annotation).__name__ == "TypeAliasType" and annotation not in aliases:  # It may name itself.
        yield from _classes(annotation.__value__, (*aliases, annotation))


def _members(kind: type) -> dict[str, Any]:
    """Return the type of each key in a table that is a model, a dataclass or a TypedDict."""
    if issubclass(kind, BaseModel):
        return {key: field.annotation for key, field in fields_by_key(kind).items()}
    try:
        return get_type_hints(kind) if is_dataclass(kind) or issubclass(kind, dict) else {}
    except NameError:  # Only pydantic can resolve a name that is local to a class. `check_gone` covers it.
        return {}


def _secret_parts(text: str) -> list[str]:
    return [found[2] for pattern in _IN_URLS for found in pattern.finditer(text)] if "://" in text else []


def _noted(value: Any, *, is_whole: bool) -> Any:
    parts = [*_secret_parts(text := str(value)), *([text] if is_whole else [])]
    _seen.update({*parts, *map(unquote, parts)} - {STARS})
    _whole.update({text} if parts and STARS not in text else ())
    return value


def _starred(value: Any, *, is_whole: bool) -> str:
    text = str(value)
    for pattern in _IN_URLS:
        text = pattern.sub(rf"\g<1>{STARS}", text)
    return STARS if is_whole else text
