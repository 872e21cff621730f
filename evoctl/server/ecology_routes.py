"""Stored ecologies, and one route for each query. A request names ecologies, never files."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from email.message import EmailMessage
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Path, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse

from ecology import Ecology, InputError
from ecology.documents import Document, from_document, parse_json, to_document
from ecology.model import listed
from ecology.queries import QUERIES, prepare
from ecology.queries.base import VALUE_WORK, Question
from ecology.tables import read_csv
from evoctl.server import turns
from evoctl.server.guards import MAX_BODY_BYTES

MAX_UPLOADS = 32
MAX_UPLOAD_ENTRIES = 2_000_000
MAX_UPLOAD_WORLDS = 1000
MAX_NAME = 100
MAX_WORK = 2_000_000_000
# Requests above this much work take turns, so that the others always find a thread and a core.
LONG_WORK = 10_000_000
LONG_AT_ONCE = 2
BYTE_WORK = 20


class Store:
    """The ecologies that the server started with, which stay, and those uploaded since."""

    def __init__(self, fixed: Mapping[str, Ecology]) -> None:
        self.fixed = dict(fixed)
        self._uploads: dict[str, Ecology] = {}
        self._lock = threading.Lock()

    def all(self) -> dict[str, Ecology]:
        with self._lock:
            return self.fixed | self._uploads

    def get(self, name: str) -> Ecology:
        known = self.all()
        if name not in known:
            hint = f"There are {listed(list(known))}." if known else "There are none: PUT one."
            raise HTTPException(404, f"No ecology is called {name!r:.100}. {hint}")
        return known[name]

    def check_room(self, name: str) -> None:
        self._check_not_fixed(name)
        if len(name) > MAX_NAME:
            raise InputError(f"An ecology's name is limited to {MAX_NAME} characters.")
        if name not in self._uploads and len(self._uploads) >= MAX_UPLOADS:
            raise HTTPException(409, f"The limit of {MAX_UPLOADS} uploaded ecologies is reached. DELETE one.")

    def put(self, name: str, ecology: Ecology) -> bool:
        """Whether the name is new."""
        with self._lock:
            self.check_room(name)
            new = name not in self._uploads
            self._uploads[name] = ecology
            return new

    def delete(self, name: str) -> None:
        self.get(name)
        self._check_not_fixed(name)
        with self._lock:
            self._uploads.pop(name, None)

    def _check_not_fixed(self, name: str) -> None:
        if name in self.fixed:
            raise HTTPException(409, f"{name!r} was given when the server started, and cannot be changed.")


class Workload:
    """Admits a piece of work or refuses it at once. Nothing waits in a queue."""

    def __init__(self) -> None:
        self._long = threading.Semaphore(LONG_AT_ONCE)

    @contextmanager
    def admit(self, work: float) -> Iterator[None]:
        if work > MAX_WORK:
            raise HTTPException(
                413,
                f"This needs about {work:.2g} units of work, past the server's limit of {MAX_WORK:.2g}. "
                "Choose fewer `worlds`, or use `evoctl ecology`, which has no such limit.",
            )
        long = work > LONG_WORK
        if long and not self._long.acquire(blocking=False):
            message = f"The server is busy with its limit of {LONG_AT_ONCE} long requests. Try again."
            raise HTTPException(429, message, {"Retry-After": "5"})
        try:
            yield
        finally:
            if long:
                self._long.release()


async def _body(request: Request) -> bytes:
    return await request.body()


Name = Annotated[str, Path(description="An ecology's name.")]
Body = Annotated[bytes, Depends(_body)]


def ecology_router(ecologies: Mapping[str, Ecology]) -> APIRouter:
    router, store, workload = APIRouter(tags=["ecologies"]), Store(ecologies), Workload()

    @router.get("/limits")
    def limits() -> dict[str, int]:
        """What the server refuses to go past."""
        return {
            "body_bytes": MAX_BODY_BYTES,
            "uploads": MAX_UPLOADS,
            "upload_entries": MAX_UPLOAD_ENTRIES,
            "upload_worlds": MAX_UPLOAD_WORLDS,
            "name_characters": MAX_NAME,
            "work": MAX_WORK,
            "long_work": LONG_WORK,
            "long_at_once": LONG_AT_ONCE,
            "long_rows": turns.LONG_ROWS,
            "long_answers_at_once": turns.AT_ONCE,
        }

    @router.get("/ecologies")
    def list_ecologies() -> list[dict[str, Any]]:
        """Each stored ecology's name and size."""
        return [_outline(name, ecology) for name, ecology in store.all().items()]

    @router.put("/ecologies/{name}", openapi_extra=_takes(Document.model_json_schema(), "text/csv"))
    def upload_ecology(name: Name, body: Body, request: Request) -> Response:
        """Keep an ecology in memory: JSON, or as `text/csv` a long table.

        That has the columns `world`, `context`, `token`, and `count` or `probability`. A new name gives 201.
        """
        store.check_room(name)
        sent = EmailMessage()
        sent["content-type"] = request.headers.get("content-type", "application/json")
        warnings: list[str] = []
        with workload.admit(BYTE_WORK * len(body)):
            if sent.get_content_type() == "text/csv":
                charset, remedy = sent.get_content_charset(), "send UTF-8, or `text/csv; charset=NAME`"
                ecology = read_csv(
                    body, MAX_UPLOAD_ENTRIES, encoding=charset, remedy=remedy, warn=warnings.append
                )
            else:
                ecology = from_document(parse_json(body), MAX_UPLOAD_ENTRIES)
        _check_upload(ecology)
        answer = _outline(name, ecology) | ({"warnings": warnings} if warnings else {})
        return JSONResponse(answer, 201 if store.put(name, ecology) else 200)

    @router.get("/ecologies/{name}")
    def download_ecology(name: Name) -> Response:
        """The ecology, as in a JSON file."""
        ecology = store.get(name)
        with workload.admit(VALUE_WORK * ecology.probs.size):
            return JSONResponse(to_document(ecology))

    @router.delete("/ecologies/{name}", status_code=204)
    def delete_ecology(name: Name) -> None:
        """Forget an uploaded ecology."""
        store.delete(name)

    for query, kind in QUERIES.items():
        router.post(
            f"/ecologies/{{name}}/{query}",
            name=query,
            operation_id=query,
            description=inspect.getdoc(kind),
            openapi_extra=_takes(kind.model_json_schema()),
        )(_asker(query, store, workload))
    return router


def _asker(query: str, store: Store, workload: Workload) -> Callable[[str, bytes], Awaitable[Response]]:
    def check(name: str, body: bytes) -> Question:
        ecology = store.get(name)
        with workload.admit(BYTE_WORK * len(body)):
            arguments = parse_json(body) if body.strip() else {}
            if isinstance(arguments, dict) and isinstance(arguments.get("other"), str):
                arguments["other"] = store.get(arguments["other"])
            return prepare(ecology, query, arguments)

    async def ask(name: Name, body: Body) -> Response:
        question = await run_in_threadpool(check, name, body)
        with workload.admit(question.work):
            run = _run_abandonably if question.work > LONG_WORK else run_in_threadpool
            return await run(lambda: JSONResponse(question.answer()))

    return ask


async def _run_abandonably(work: Callable[[], Response]) -> Response:
    """In a daemon thread: the pool's threads would keep an interrupted server alive until they finish."""
    result: Future[Response] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        return await asyncio.wrap_future(result)
    except asyncio.CancelledError:
        raise HTTPException(503, "The server is stopping.") from None


def _check_upload(ecology: Ecology) -> None:
    """Estimating a query's work visits each world, and an answer can repeat a name once for each pair."""
    if len(ecology.worlds) > MAX_UPLOAD_WORLDS:
        raise InputError(f"An upload is limited to {MAX_UPLOAD_WORLDS:,} worlds.")
    if len(longest := max(ecology.worlds, key=len)) > MAX_NAME:
        raise InputError(f"A world's name is limited to {MAX_NAME} characters: {longest[:40]!r}...")


def _takes(schema: dict[str, Any], *also: str) -> dict[str, Any]:
    """The body's OpenAPI entry. The ecology package checks bodies, so that its messages are the same here."""
    content = {"application/json": {"schema": schema}} | {
        kind: {"schema": {"type": "string"}} for kind in also
    }
    return {"requestBody": {"required": bool(schema.get("required")), "content": content}}


def _outline(name: str, ecology: Ecology) -> dict[str, Any]:
    sizes = zip(("worlds", "contexts", "tokens"), ecology.probs.shape, strict=True)
    return {"name": name, **dict(sizes), "rescaled": ecology.rescaled}
