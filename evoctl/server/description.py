"""The OpenAPI description, completed with each route's example and the keys of its answer."""

import json
import shlex
import tomllib
from importlib.resources import files
from typing import Any

_EXAMPLE_NAMES = {"run": "first", "individual": "best", "name": "coins"}


def completed(openapi: dict[str, Any]) -> dict[str, Any]:
    """Each operation gets `x-example`, a command, and `x-order`, in which the commands can be run."""
    reference = tomllib.loads(files("evoctl.server").joinpath("reference.toml").read_text(encoding="utf-8"))
    for operation in (one for operations in openapi["paths"].values() for one in operations.values()):
        if operation["responses"].pop("422", None):  # FastAPI's own status for a bad parameter.
            operation["responses"]["400"] = {"description": "Bad input. `detail` has the cause."}
    for name in ("HTTPValidationError", "ValidationError"):
        openapi.get("components", {}).get("schemas", {}).pop(name, None)
    for order, (route, entry) in enumerate(reference["routes"].items()):
        method, path = route.split()
        if operation := openapi["paths"].get(path, {}).get(method.lower()):
            operation |= {"x-order": order, "x-example": _command(method, path, entry)}
            if "csv" in entry:
                operation["x-csv-example"] = _command(method, path, entry, "text/csv")
                operation["requestBody"]["content"]["text/csv"]["example"] = entry["csv"]
            if "body" in entry:
                operation["requestBody"]["content"]["application/json"]["example"] = json.loads(entry["body"])
            groups = [*(reference["keys"][group] for group in entry.get("keys", ())), entry.get("more", {})]
            if keys := {key: {"description": meaning} for group in groups for key, meaning in group.items()}:
                one = {"type": "object", "properties": keys}
                schema = {"type": "array", "items": one} if entry.get("is_list") else one
                operation["responses"]["200"]["content"] = {"application/json": {"schema": schema}}
    return openapi


def _command(method: str, path: str, entry: dict[str, Any], media: str = "application/json") -> str:
    query = f"?{entry['query']}".replace(">", "%3E") if "query" in entry else ""
    words = [
        "curl",
        *(["-X", method] if method != "GET" else []),
        f'"$URL{path.format_map(_EXAMPLE_NAMES | entry)}{query}"',
    ]
    if body := entry.get("csv" if media == "text/csv" else "body"):
        words += [f"-H 'Content-Type: {media}'", "\\\n ", "-d", shlex.quote(body)]
    return " ".join(words)
