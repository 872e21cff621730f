"""The OpenAPI description as a page. It has no script and loads nothing."""

from html import escape
from typing import Any

STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem; }
:root { color-scheme: light dark; }
section { border-top: 1px solid #8886; }
h2 { font: bold 1rem ui-monospace, monospace; overflow-wrap: anywhere; }
th, td { text-align: left; vertical-align: top; padding: 0 1rem .3rem 0; }
"""


def reference_page(openapi: dict[str, Any]) -> str:
    title = escape(openapi["info"]["title"])
    sections = "".join(
        _section(f"{method.upper()} {path}", operation)
        for path, operations in openapi["paths"].items()
        for method, operation in operations.items()
    )
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"<title>{title}</title><style>{STYLE}</style><h1>{title}</h1>"
        f'<p>{escape(openapi["info"]["description"])} For programs: <a href="openapi.json">openapi.json</a>.'
        f"{sections}</html>"
    )


def _section(heading: str, operation: dict[str, Any]) -> str:
    body = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
    inputs = [(p["name"], p["in"], p["required"], p["schema"]) for p in operation.get("parameters", [])]
    inputs += [(k, "body", k in body.get("required", []), v) for k, v in body.get("properties", {}).items()]
    rows = "".join(
        "<tr>"
        + "".join(f"<td>{escape(cell)}" for cell in (name, place, _need(required, schema), _about(schema)))
        for name, place, required, schema in inputs
    )
    table = rows and f"<table><tr><th>Name<th>In<th>Default<th>Meaning{rows}</table>"
    description = escape(operation.get("description", ""))
    return f"<section><h2>{escape(heading)}</h2><p>{description}</p>{table}</section>"


def _need(required: bool, schema: dict[str, Any]) -> str:
    default = schema.get("default")
    return "required" if required else "" if default is None else str(default)


def _about(schema: dict[str, Any]) -> str:
    kinds = [form["type"] for form in schema.get("anyOf", [schema]) if form.get("type", "null") != "null"]
    return str(schema.get("description", "")) + (f" ({' or '.join(kinds)})" if kinds else "")
