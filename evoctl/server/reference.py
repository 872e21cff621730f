"""The OpenAPI description as a page. It has no script and loads nothing."""

import json
import re
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem; }
:root { color-scheme: light dark; }
nav ul { columns: 19rem; padding: 0; list-style: none; font: 0.9rem/1.7 ui-monospace, monospace; }
nav li { overflow-wrap: anywhere; break-inside: avoid; }
details { padding: 0.3rem 0; border-top: 1px solid #8886; }
summary { font: bold 1rem ui-monospace, monospace; overflow-wrap: anywhere; cursor: pointer; }
details > div { scroll-margin-top: 3rem; }
table, pre { display: block; margin: 0.6rem 0; overflow-x: auto; }
pre { padding: 0.6rem; background: #8882; white-space: pre-wrap; }
th, td { text-align: left; vertical-align: top; padding: 0 1rem .3rem 0; }
"""
_BOUNDS = {
    "minimum": "≥ {}",
    "exclusiveMinimum": "> {}",
    "maximum": "≤ {}",
    "exclusiveMaximum": "< {}",
    "minItems": "at least {} long",
    "maxItems": "at most {} long",
}
Schema = dict[str, Any]


def reference_page(openapi: dict[str, Any]) -> str:
    title = escape(openapi["info"]["title"])
    routes = [
        (f"{method.upper()} {path}", operation)
        for path, operations in openapi["paths"].items()
        for method, operation in operations.items()
    ]
    routes.sort(key=lambda route: route[1].get("x-order", -1))
    contents = "".join(
        f'<li><a href="#{_anchor(heading)}">{escape(_short(heading))}</a>' for heading, _ in routes
    )
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"<title>{title}</title><style>{STYLE}</style><h1>{title}</h1>"
        f'<p>{_text(openapi["info"]["description"])} For programs: <a href="openapi.json">openapi.json</a>.'
        "<p>The examples run in this order, with <code>$URL</code> as this server and a run called first."
        f"<nav><h2>Contents</h2><ul>{contents}</ul></nav>"
        f"<h2>Routes</h2>{''.join(_section(*route) for route in routes)}</html>"
    )


def _short(heading: str) -> str:
    """Leave out the start that many routes share."""
    return re.sub(r" /\w+/\{\w+\}(/\w+/\{\w+\})?(?=/)", " …", heading)


def _anchor(heading: str) -> str:
    return "-".join(re.findall(r"\w+", heading.lower()))


def _section(heading: str, operation: dict[str, Any]) -> str:
    """A route is folded away. A link to its contents unfolds it."""
    body = _json_schema(operation.get("requestBody", {}))
    inputs = [(p["name"], p["in"], p["required"], p["schema"]) for p in operation.get("parameters", [])]
    inputs += [(k, "body", k in body.get("required", []), v) for k, v in body.get("properties", {}).items()]
    rows = [
        (name, place, _need(required, schema), _allowed(schema), schema.get("description", ""))
        for name, place, required, schema in inputs
    ]
    answer = _json_schema(operation["responses"].get("200", {}))
    keys = [
        (key, one["description"]) for key, one in answer.get("items", answer).get("properties", {}).items()
    ]
    # The CSV comes first, as the later examples need the ecology that the JSON has.
    commands = [operation[key] for key in ("x-csv-example", "x-example") if key in operation]
    example = "".join(f"<pre>{escape(command)}</pre>" for command in commands)
    return (
        f'<section><details><summary>{escape(heading)}</summary><div id="{_anchor(heading)}">'
        f"<p>{_text(operation.get('description', ''))}</p>"
        f"{_table(['Name', 'In', 'Default', 'Allowed', 'Meaning'], rows)}{example}"
        f"{_table(['Each of the answer’s items' if 'items' in answer else 'Answer', ''], keys)}"
        "</div></details></section>"
    )


def _json_schema(part: dict[str, Any]) -> Schema:
    schema: Schema = part.get("content", {}).get("application/json", {}).get("schema", {})
    return schema


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = "".join("<tr>" + "".join(f"<td>{_text(cell)}" for cell in row) for row in rows)
    return lines and f"<table><tr>{''.join(f'<th>{title}' for title in header)}{lines}</table>"


def _text(text: str) -> str:
    return re.sub("`([^`]+)`", r"<code>\1</code>", escape(text))


def _need(required: bool, schema: Schema) -> str:
    default = schema.get("default")
    return "required" if required else "" if default is None else json.dumps(default)


def _allowed(schema: Schema) -> str:
    """As in `list of list of number`."""
    if "anyOf" in schema:
        return " or ".join(_allowed(form) for form in schema["anyOf"] if form.get("type") != "null")
    if "enum" in schema:
        return ", ".join(f"`{value}`" for value in schema["enum"])
    kind = schema.get("type", "")
    if kind == "array":
        items = _allowed(schema["items"])
        kind = f"list of ({items})" if " or " in items else f"list of {items}"
    elif kind == "object":
        kind = "an ecology, as in an upload"
    # Larger bounds are only those of machine numbers.
    bounds = [
        words.format(f"{schema[key]:g}")
        for key, words in _BOUNDS.items()
        if abs(schema.get(key, 1e15)) < 1e15
    ]
    return ", ".join([kind, *bounds])
