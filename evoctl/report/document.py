"""The report: one HTML file that needs no other, beside its figures as PNG and SVG."""

import base64
import time
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ecology import InputError
from evo.genealogy.queries import open_genealogy
from evo.locations import Location
from evo.runs.status import RunView, described_times, read_file, remove_file, write_file
from evo.settings import flattened
from evoctl.output import shown
from evoctl.report import PAGE, captions, selection, standing, style, trees, trends, worlds
from evoctl.report.curves import evenly
from evoctl.report.data import ReportData
from evoctl.report.findings import early_end
from evoctl.report.training import Training

_TABLE_ROWS = 30
_MOST_WARNINGS = 10


def write(run: Location, out: Location | None, trait: str | None) -> Location:
    view, genealogy = RunView(run), open_genealogy(run)
    out = out or run / "report"
    status, table = genealogy.status(), genealogy.table()
    if trait is not None and trait not in (
        known := ["risk", view.config.selection.goal.name, *view.config.traits]
    ):
        raise InputError(f"{trait} is not one of: {', '.join(dict.fromkeys(known))}")
    body, stale = [f"<h1>{escape(view.name)}</h1>"], _figures_in(out)
    if len(table):
        data = ReportData(table, genealogy.record)
        training = Training.of(genealogy, data.winner["id"])
        body += _overview(data, status, view.warnings()[0])
        if training.note and not training.curves:
            body.append(f'<p class="note">{escape(training.note)}</p>')
        with style.styled():
            for name, figure in _figures(data, training, view, trait):
                images = style.rendered(figure)
                for suffix, image in images.items():
                    write_file(out / f"{name}.{suffix}", image)
                stale.discard(name)
                caption = training.note if name == "curves" else captions.caption(name, data)
                body.append(_section(name, caption, data, images["svg"]))
        body += [*_answers(data, view.answers()), *_tables(data)]
    else:
        body.append(f"<p>The run is {status['state']}, and has no individuals yet.</p>")
    settings = [
        pair for pair in flattened(view.config.model_dump(mode="json")).items() if pair[1] is not None
    ]
    body.append(f"<details><summary>Settings</summary>{_table(['key', 'value'], settings)}</details>")
    page = (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escape(view.name)}</title>\n"
        f"<style>{files('evoctl.report').joinpath('report.css').read_text()}</style>\n"
    )
    for file in (f"{name}.{suffix}" for name in stale for suffix in ("png", "svg")):
        remove_file(out / file)
    write_file(out / PAGE, (page + "\n".join(body) + "\n</html>\n").encode(errors="replace"))
    return out / PAGE


def _figures_in(out: Location) -> set[str]:
    """Those of the report that is there now. Other files are not ours, whatever their names."""
    page = (read_file(out / PAGE) or b"").decode(errors="replace")
    return {
        name for name, title in captions.TITLES.items() if f'<img alt="{escape(title)}" src="data:' in page
    }


def _figures(
    data: ReportData, training: Training, view: RunView, trait: str | None
) -> Iterator[tuple[str, Figure]]:
    column = [*data.traits, "risk"][0] if trait is None else f"trait_{trait}"
    colour = data.quantity(column if column in data.traits else "risk")
    yield "traits", trends.risk_and_traits(data)
    if training.curves:
        yield "curves", trends.training(training)
    if data.has_selection:
        yield "genealogy", trees.genealogy(data, colour)
        yield "survivors", trees.survivors(data, colour)
        yield "founders", trees.muller(data)
    if figure := trends.front(data):
        yield "front", figure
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
    goal, ancestor = data.goal, "common ancestor of the last generation"
    state = " ".join(filter(None, [status["state"], early_end(data, status)]))
    among = " of a centre" if data.strategic[winner["generation"]] else ""
    among += f" in {standing.compared_generations(data)}" if data.comparable_since else ""
    best = f"{goal.best} {goal.name}{among}" if not data.record.retrained else f"last {goal.name}"
    facts = {
        f"generations, {state}": f"{data.last:,} of {status['generations']:,}",
        f"individuals, {len(pedigree.living):,} in the last generation": f"{len(pedigree):,}",
        f"{best}: individual {winner['id']}, generation {winner['generation']:,}": shown(
            goal.sign * winner["risk"] + 0
        ),
    }
    if data.objectives:
        facts[f"models on the front of {', '.join(data.objectives)}"] = f"{len(data.front):,}"
    if data.has_selection and not data.strategic[-1]:
        facts |= (
            {ancestor: "none yet"}
            if common is None
            else {f"{ancestor}, born in generation {born:,}": f"id {common}"}
        )
    notes = list(data.findings)
    if shares := status["time_shares"]:
        notes.append(f"The workers' time: {described_times(shares)}.")
    notes += [f"Warning: {message}." for message in warnings[:_MOST_WARNINGS]]
    if status["error"]:
        notes.insert(0, f"The run failed: {status['error']}")
    return [
        f'<p class="note">{escape(status["organism"])}, run {escape(status["id"])}, as it stood on '
        f"{time.strftime('%Y-%m-%d at %H:%M %Z')}. <code>evoctl report</code> brings this up to date.</p>",
        '<div class="facts">',
        *(f"<p><b>{escape(value)}</b>{escape(label)}</p>" for label, value in facts.items()),
        "</div><ul>",
        *(f"<li>{escape(line)}</li>" for line in notes),
        "</ul>",
    ]


def _section(name: str, caption: str, data: ReportData, svg: bytes) -> str:
    title, caption = escape(captions.TITLES[name]), escape(caption)
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    section = (
        f'<h2>{title}</h2><p class="note">{caption}'
        '<span class="narrow"> The figure scrolls sideways.</span></p>'
        f'<div class="figure"><img alt="{title}" src="{source}"></div>'
    )
    if name == "ecology" and (letters := worlds.short_names(data)):
        section += _table(["", "partition"], map(reversed, letters.items()), kind="table wrapping")
    return section


def _answers(data: ReportData, stored: dict[str, Any] | None) -> list[str]:
    if not (stored and stored["answers"]):
        return []
    who = (
        "the winner" if stored["id"] == data.winner["id"] else f"individual {stored['id']}, an earlier winner"
    )
    titles = {"prompt": "prompt", "expected": "expected", "base": "the base model", "answer": who}
    keys = [key for key in titles if any(row[key] is not None for row in stored["answers"])]
    return [
        "<h2>Answers</h2>",
        '<p class="note">To the first few held-out prompts, with the likeliest token at each step.</p>',
        _table(
            [titles[key] for key in keys],
            ([row[key] for key in keys] for row in stored["answers"]),
            "table answers",
        ),
    ]


def _tables(data: ReportData) -> list[str]:
    columns = ["risk", *data.traits, *data.metrics]
    rows = [row for column in columns for row in _first_last_and_best(data, column)]
    rows += [["partition", None, None, data.winner["partition"]]] if "partition" in data.winner else []
    sources = [key for key in ("donor_ids", "island", "era") if key in data.winner]
    keys = ["generation", "id", *sources, "risk", *["fitness"] * data.has_selection, *data.traits]
    members, ranks = evenly(len(data.line), _TABLE_ROWS), standing.ranks(data)
    line = data.table.select(keys).take(data.line[members]).to_pylist()
    for row, generation in zip(line, members, strict=True):
        row["risk"] *= data.goal.sign
        if data.has_selection:
            row["rank"] = (
                "centre" if data.strategic[generation] else "{:,} of {:,}".format(*ranks[generation])
            )
        if "donor_ids" in row:
            row["donor_ids"] = ", ".join(map(str, row["donor_ids"])) or None
        row["id"] = f"{row['id']} (copy)" if data.line_copies[generation] else row["id"]
    some = f"{len(line)} of its {len(data.line):,} members. " if len(line) < len(data.line) else ""
    some += "A copy is its parent's model, unchanged. " if data.line_copies.any() else ""
    first = "first centre" if data.strategic[0] else "founders' mean"
    last = "last centre" if data.strategic[-1] else "last generation's mean"
    return [
        "<h2>First, last and best</h2>",
        _table(["", first, last, "winner"], rows),
        "<h2>The winner's line</h2>",
        f'<p class="note">{some}<code>evoctl lineage ancestors RUN best --json</code> has every column.</p>',
        _table(
            [data.goal.name if key == "risk" else key.removeprefix("trait_") for key in line[0]],
            (row.values() for row in line),
        ),
    ]


def _first_last_and_best(data: ReportData, column: str) -> list[list[object]]:
    """A choice has a row of shares for each value of the founders, the last generation or the winner."""
    quantity = data.quantity(column)
    if column == f"metric_{data.goal.name}" and data.goal.sign < 0:
        return []
    if not quantity.labels:
        best = data.goal.sign * data.winner["risk"] if column == "risk" else data.winner[column]
        means = [mean if np.isfinite(mean) else None for mean in data.spread(quantity).mean[[0, -1]]]
        return [[f"{quantity.name} (geometric)" if quantity.log else quantity.name, *means, best]]
    shares, own = (
        data.census.shares(quantity.values, len(quantity.labels)),
        quantity.values[data.winner["id"]],
    )
    return [
        [f"{quantity.name} = {label}", f"{share[0]:.0%}", f"{share[-1]:.0%}", "yes" if code == own else "no"]
        for code, (label, share) in enumerate(zip(quantity.labels, shares, strict=True))
        if share[0] or share[-1] or code == own
    ]


def _table(header: Sequence[str], rows: Iterable[Iterable[object]], kind: str = "table") -> str:
    """On a narrow screen each row is a block of labelled cells, so that none is cut off."""

    def line(cells: Iterable[object]) -> str:
        pairs = zip(header, cells, strict=True)
        return "".join(
            f'<td data-label="{escape(title)}">{escape(shown(cell))}</td>' for title, cell in pairs
        )

    titles = "".join(f"<th>{escape(title)}</th>" for title in header)
    lines = "".join(f"<tr>{line(row)}</tr>\n" for row in rows)
    return f'<div class="{kind}"><table><tr class="titles">{titles}</tr>\n{lines}</table></div>'
