"""The report: one HTML file that needs no other, beside its figures as PNG and SVG."""

import base64
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files
from typing import Any

from matplotlib.figure import Figure

from ecology import InputError
from evo.genealogy.queries import open_genealogy
from evo.locations import Location
from evo.runs.view import RunView, described_change, described_times, write_file
from evo.settings import flattened
from evoctl.output import shown
from evoctl.report import selection, style, trees, trends, worlds
from evoctl.report.curves import evenly
from evoctl.report.data import ReportData
from evoctl.report.findings import findings

_TABLE_ROWS = 30
_MOST_WARNINGS = 10
_SECTIONS = {
    "traits": (
        "Risk and traits",
        "The population's mean, with a band from its 10th to its 90th percentile. The red line runs through "
        "the winner's ancestors: the schedule by which it was trained.",
    ),
    "genealogy": (
        "Genealogy",
        "Each dot, or cell in a large population, is an individual. Dark lines lead from parent to child "
        "into the last generation, and the red one to the winner. Height has no meaning.",
    ),
    "survivors": (
        "Survivors' tree",
        "The same tree without the lines that died out. The winner's is shaded red.",
    ),
    "founders": ("Muller plot", "Each band holds the descendants of one founder."),
    "selection": (
        "Selection",
        "The Price term is the change that fitness leads one to expect among the drawn parents; z tests the "
        "draw against it. A trait can leave the grey band of plain drift by riding along with a "
        "winning line, which the verdicts above allow for.",
    ),
    "ecology": (
        "Worlds told apart",
        "A model merges two worlds when its predictions for them are within τ. In a partition, commas join "
        "merged worlds and bars separate them.",
    ),
    "metrics": ("Metrics", "The other metrics, as training curves. The table below lists every one."),
}


def write(run: Location, out: Location | None, trait: str | None) -> Location:
    view, genealogy = RunView(run), open_genealogy(run)
    out = out or run / "report"
    status, table = genealogy.status(), genealogy.table()
    if trait is not None and trait not in (known := ["risk", *view.config.traits]):
        raise InputError(f"{trait} is not one of: {', '.join(known)}")
    body = [f"<h1>{escape(view.name)}</h1>"]
    if len(table):
        data = ReportData(table, genealogy.record)
        body += _overview(data, status, view.warnings()[0])
        with style.styled():
            for name, figure in _figures(data, view, trait):
                images = style.rendered(figure)
                for suffix, image in images.items():
                    write_file(out / f"{name}.{suffix}", image)
                body.append(_section(name, images["svg"]))
        body += _tables(data)
    else:
        body.append(f"<p>The run is {status['state']}, and has no individuals yet.</p>")
    settings = flattened(view.config.model_dump(mode="json", exclude_none=True))
    body.append(f"<details><summary>Settings</summary>{_table(['key', 'value'], settings.items())}</details>")
    page = (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escape(view.name)}</title>\n"
        f"<style>{files('evoctl.report').joinpath('report.css').read_text()}</style>\n"
    )
    write_file(out / "report.html", (page + "\n".join(body) + "\n</html>\n").encode(errors="replace"))
    return out / "report.html"


def _figures(data: ReportData, view: RunView, trait: str | None) -> Iterator[tuple[str, Figure]]:
    column = [*data.traits, "risk"][0] if trait is None else f"trait_{trait}"
    colour = data.quantity(column if column in data.traits else "risk")
    yield "traits", trends.risk_and_traits(data)
    yield "genealogy", trees.genealogy(data, colour)
    yield "survivors", trees.survivors(data, colour)
    yield "founders", trees.muller(data)
    if figure := selection.diagnostics(data):
        yield "selection", figure
    if view.config.ecology.measure and (tau := view.tau()) is not None:
        yield "ecology", worlds.behaviour(data, view.ecology().worlds, tau)
    if figure := trends.metrics(data):
        yield "metrics", figure


def _overview(data: ReportData, status: dict[str, Any], warnings: Sequence[str]) -> list[str]:
    winner, pedigree = data.winner, data.pedigree
    common = pedigree.mrca(pedigree.living.tolist())
    born = None if common is None else data.table["generation"][common].as_py()
    facts = {
        f"generations, {status['state']}": f"{data.last:,} of {status['generations']:,}",
        f"individuals, {len(pedigree.living):,} in the last generation": f"{len(pedigree):,}",
        f"lowest risk: individual {winner['id']}, generation {winner['generation']:,}": shown(winner["risk"]),
        "common ancestor" + ("" if common is None else f", generation {born:,}"): (
            "none yet" if common is None else str(common)
        ),
    }
    notes = [f"Forked from {o.name} at generation {o.generation}." for o in data.record.origins[-1:]]
    notes += [f"{described_change(change)}." for change in status["changes"]]
    if "error" in data.table.column_names and len(errors := data.table["error"].drop_null()):
        notes.append(
            f"{len(errors):,} individuals failed and have the risk NaN. The first error: {errors[0]}"
        )
    if shares := status["time_shares"]:
        notes.append(f"The workers' time: {described_times(shares)}.")
    notes += [f"Warning: {message}." for message in warnings[:_MOST_WARNINGS]]
    notes += [f"It failed: {status['error']}"] if status["error"] else []
    return [
        f'<p class="note">{escape(status["organism"])}, run {escape(status["id"])}</p>',
        '<div class="facts">',
        *(f"<p><b>{escape(value)}</b>{escape(label)}</p>" for label, value in facts.items()),
        "</div><ul>",
        *(f"<li>{escape(line)}</li>" for line in [*notes, *findings(data.summary)]),
        "</ul>",
    ]


def _section(name: str, svg: bytes) -> str:
    title, caption = map(escape, _SECTIONS[name])
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return f'<h2>{title}</h2><p class="note">{caption}</p><img alt="{title}" src="{source}">'


def _tables(data: ReportData) -> list[str]:
    def values(column: str) -> list[object]:
        quantity = data.quantity(column)
        means = [None, None] if quantity.labels else data.census.spread(quantity.values).mean[[0, -1]]
        return [quantity.name, *means, data.winner[column]]

    columns = ["risk", *data.traits, *data.metrics]
    columns += ["partition"] if "partition" in data.winner else []
    keys = ["generation", "id", "risk", "fitness", *data.traits]
    line = data.table.select(keys).take(data.line[evenly(len(data.line), _TABLE_ROWS)])
    some = f"{len(line)} of its {len(data.line):,} members. " if len(line) < len(data.line) else ""
    return [
        "<h2>First, last and best</h2>",
        _table(["", "founders' mean", "last generation's mean", "winner"], map(values, columns)),
        "<h2>The winner's line</h2>",
        f'<p class="note">{some}<code>evoctl lineage ancestors RUN best --json</code> has every column.</p>',
        _table([key.removeprefix("trait_") for key in keys], (row.values() for row in line.to_pylist())),
    ]


def _table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    def line(tag: str, cells: Iterable[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(shown(cell))}</{tag}>" for cell in cells) + "</tr>\n"

    return (
        f'<div class="table"><table>{line("th", header)}{"".join(line("td", r) for r in rows)}</table></div>'
    )
