"""The genealogy's queries over HTTP, and the page that follows a run."""

import json
from importlib.resources import files
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Response
from fastapi.responses import StreamingResponse

from ecology import InputError
from evo.genealogy import exports
from evo.genealogy.queries import Genealogy
from evo.strict_json import strict
from evoctl.report.view import view
from evoctl.server.runs import Runs

_WAIT_SECONDS = 2
_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/drawing.js": ("drawing.js", "text/javascript"),
}
_MEDIA = {"json": "application/json", "csv": "text/csv", "alife": "text/csv"}


def run_router(runs: Runs) -> APIRouter:
    router = APIRouter(tags=["runs"])
    Run = Annotated[Genealogy, Depends(runs.find)]
    Everyone = Annotated[bool, Query(alias="all")]
    for path, (name, media) in _PAGE.items():
        _add_file(router, path, name, media)

    @router.get("/runs")
    def list_runs() -> Response:
        """The status of each run. Other routes take a run's name or its id."""
        return _json(runs.statuses())

    @router.get("/runs/{run}")
    def status(genealogy: Run, after: Annotated[int | None, Query(ge=-1, lt=2**53)] = None) -> Response:
        """With `after`, a live run answers once it has a later generation, or within three seconds."""
        return _json(genealogy.status() if after is None else genealogy.wait(after, _WAIT_SECONDS))

    @router.get("/runs/{run}/best")
    def best(genealogy: Run) -> Response:
        """The individual with the lowest risk, or null before the founders are there."""
        return _json(genealogy.best())

    @router.get("/runs/{run}/individuals/{individual}")
    def individual(genealogy: Run, individual: str) -> Response:
        """One row. An individual is an id, or `best`."""
        return _json(genealogy.individual(individual))

    @router.get("/runs/{run}/individuals/{individual}/ancestors")
    def ancestors(
        genealogy: Run, individual: str, limit: Annotated[int | None, Query(ge=0)] = None
    ) -> Response:
        """Rows, from the individual itself back to its founder."""
        return _json(genealogy.ancestors(individual)[:limit])

    @router.get("/runs/{run}/individuals/{individual}/descendants")
    def descendants(genealogy: Run, individual: str) -> Response:
        """Rows, by id."""
        return _json(genealogy.descendants(individual))

    @router.get("/runs/{run}/mrca")
    def mrca(genealogy: Run, ids: Annotated[list[str] | None, Query(alias="id")] = None) -> Response:
        """The most recent common ancestor of each `id`, by default of the last generation; or null."""
        return _json(genealogy.mrca(ids))

    @router.get("/runs/{run}/founders")
    def founders(genealogy: Run) -> Response:
        """Each founder's share of each generation, and the generation of fixation."""
        return _json({"fixation": genealogy.fixation(), "shares": genealogy.founder_shares().to_pylist()})

    @router.get("/runs/{run}/stats")
    def stats(genealogy: Run) -> Response:
        """What selection did in each generation, and its summary."""
        rows, summary = genealogy.analysis()
        return _json({"summary": summary, "rows": rows.to_pylist()})

    @router.get("/runs/{run}/tree")
    def tree(
        genealogy: Run,
        format: Literal["json", "newick", "alife", "csv", "dot"] = "json",
        everyone: Everyone = False,
        fold: bool = False,
    ) -> Response:
        """The last generation and its ancestors, or everyone. `fold` leaves out unbranched stretches."""
        table = genealogy.tree(everyone=everyone, fold=fold)
        if not len(table):
            raise InputError("the run has no individuals yet")
        return StreamingResponse(exports.FORMATS[format](table), media_type=_MEDIA.get(format, "text/plain"))

    @router.get("/runs/{run}/view", include_in_schema=False)
    def drawing(genealogy: Run, column: str | None = None, last: int | None = None) -> Response:
        return _json(view(genealogy, column, last))

    return router


def _add_file(router: APIRouter, path: str, name: str, media: str) -> None:
    contents = files("evoctl.server").joinpath("page", name).read_bytes()
    headers = {"Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"}
    router.add_api_route(
        path, lambda: Response(contents, headers=headers, media_type=media), include_in_schema=False
    )


def _json(value: object) -> Response:
    return Response(json.dumps(strict(value), allow_nan=False), media_type="application/json")
