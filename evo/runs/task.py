"""The `[task]` table that a run stores.

Each instance of the organism validates it, so it must give just what the user's own values give. It therefore
holds those as they were given, and a default only where spelling it out makes no difference.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from ecology import InputError
from evo.config import Config
from evo.organisms import fingerprint, loading
from evo.organisms.interface import Organism
from evo.settings import Settings, fields_by_key, key_of, validated
from evo.storage import task_secrets
from evo.storage.task_secrets import Secrets


def with_task(
    config: Config, organism: type[Organism], task: Mapping[str, Any], secrets: Secrets
) -> tuple[Config, Secrets]:
    """Return the config with this table checked and ready to be stored, and the secrets that were in it.

    Its defaults are filled in and its paths made absolute. `secrets` are those that are known already.
    """
    model = organism.Settings
    given = task_secrets.revealed(model, task, secrets)
    try:
        settings = validated(model, given, "task.")
    except InputError as error:
        raise InputError(task_secrets.scrubbed(str(error))) from None
    if config.organism in loading.BUILT_IN:
        absolute_paths = {name: absolute(value) for name, value in settings}
        table = settings.model_copy(update=absolute_paths).model_dump(mode="json")
    else:
        table = _completed(model, given | _absolute_paths(settings, given))
    table, secrets = task_secrets.hidden(model, table)
    task_secrets.check_gone(settings, table)
    return config.model_copy(update={"task": table}), secrets


def known_keys(model: type[Settings], task: Mapping[str, Any]) -> dict[str, Any]:
    """Return the table without the keys that updated code no longer takes."""
    try:
        model.model_validate(task)
    except ValidationError as error:
        unknown = {fault["loc"] for fault in error.errors() if fault["type"] == "extra_forbidden"}
        return {key: value for key, value in task.items() if (key,) not in unknown}
    return dict(task)


def beside(folder: Path, model: type[Settings], key: str, value: Any) -> Any:
    """Return a key's value from a config file. A path means the one beside that file, if there is one."""
    declared = fields_by_key(model).get(key)
    return path_beside(folder, value) if declared and "Path" in str(declared.annotation) else value


def path_beside(folder: Path, value: Any) -> Any:
    if isinstance(value, list):
        return [path_beside(folder, item) for item in value]
    return str(folder / value) if isinstance(value, str) and value and (folder / value).exists() else value


def absolute(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(absolute(item) for item in value)
    return expanded(value).resolve() if isinstance(value, Path) else value


def expanded(path: Path) -> Path:
    """Path's own method raises RuntimeError for a ~name that is no user's."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _absolute_paths(settings: Settings, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys that name paths, with those made absolute, as workers have other working folders."""
    found = {}
    for name, field in type(settings).model_fields.items():
        value, key = getattr(settings, name), key_of(name, field)
        paths = list(value) if isinstance(value, list | tuple) else [value]
        if not (paths and all(isinstance(path, Path) for path in paths)):
            continue
        source = given.get(key, value)
        texts = source if isinstance(source, list | tuple) else [source]
        if absolute([Path(str(text)) for text in texts]) == absolute(paths):  # No validator has changed them.
            found[key] = to_jsonable_python(absolute(value))
    return found


def _completed(model: type[Settings], given: Mapping[str, Any]) -> dict[str, Any]:
    """Add each default, unless it follows another key, is a secret, or changes when it is validated."""
    settings, table = validated(model, given, "task."), dict(given)
    fields, given_secrets = model.model_fields, task_secrets.hidden(model, given)[1].keys()
    wanted = {name: _digest(getattr(settings, name)) for name in fields}
    drawn = {
        name for name, field in fields.items() if field.default_factory and key_of(name, field) not in given
    }
    # A factory may give another value each time. Until that is spelt out, it cannot be compared.
    for name in sorted(fields, key=lambda name: name not in drawn):
        field, value = fields[name], getattr(settings, name)
        key, compared = key_of(name, field), {name} if name in drawn else fields.keys()
        is_own_default = field.default_factory or _digest(field.default) == wanted[name]
        is_derived = name in settings.model_fields_set or field.default_factory_takes_validated_data
        if key not in given and (is_derived or not is_own_default):
            continue
        try:
            spelt = {key: _with_defaults(given.get(key, ...), to_jsonable_python(value, by_alias=True))}
            again = model.model_validate(table | spelt)
        except Exception:  # A user's validator may refuse its own result in any way.
            continue
        is_same = all(_digest(getattr(again, one)) == wanted[one] for one in compared)
        if is_same and task_secrets.hidden(model, spelt)[1].keys() <= given_secrets:
            table |= spelt
    order = list(fields_by_key(model))
    return dict(sorted(table.items(), key=lambda item: [*order, item[0]].index(item[0])))


def _with_defaults(given: Any, whole: Any) -> Any:
    """Return a given value with the keys that its tables leave out. An ellipsis stands for none given."""
    if isinstance(given, dict) and isinstance(whole, dict):
        return given | {key: _with_defaults(given.get(key, ...), item) for key, item in whole.items()}
    return whole if given is ... else given


def mean_the_same(model: type[Settings], first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Return whether two tables give the same settings, however they spell them."""
    try:
        return _digest(model.model_validate(first)) == _digest(model.model_validate(second))
    except ValidationError:
        return False


def _digest(value: Any) -> str:
    """Unlike `==`, it serves for arrays too. It leaves out which of a table's keys were given."""

    def contents(part: Any) -> Any:
        if isinstance(part, BaseModel):
            private = {name: getattr(part, name, None) for name in part.__private_attributes__}
            return type(part).__qualname__, contents(dict(sorted(dict(part).items())) | private)
        if isinstance(part, dict):
            return {key: contents(item) for key, item in part.items()}
        return [type(part), *map(contents, part)] if isinstance(part, list | tuple) else part

    return fingerprint.digest(contents(value))
