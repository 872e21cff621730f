"""The application, and the process that serves it."""

import contextlib
import re
import socket
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import version

import uvicorn
from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse

from ecology import Ecology, InputError
from evo.errors import RunFailed
from evoctl.output import say
from evoctl.server.description import completed
from evoctl.server.ecology_routes import ecology_router
from evoctl.server.guards import Guard, is_loopback
from evoctl.server.reference import reference_page
from evoctl.server.runs import is_unreachable


def create_app(
    *, ecologies: Mapping[str, Ecology], token: str | None, routers: Sequence[APIRouter] = ()
) -> FastAPI:
    """The token guards every route. Without one, only requests addressed to a loopback host are answered."""
    if token is not None and not re.fullmatch(r"[!-~]+", token):
        raise InputError("A token cannot be empty, and must be printable ASCII without spaces.")
    # FastAPI's own pages load their scripts from the internet.
    app = FastAPI(
        title="evo-ecology",
        version=version("evo-ecology"),
        description="Quantities are in nats, and infinity is null. A refusal gives its cause in `detail`.",
        docs_url=None,
        redoc_url=None,
    )
    app.add_middleware(Guard, token=token)
    for router in (*routers, ecology_router(ecologies)):
        app.include_router(router)

    plain = app.openapi
    vars(app)["openapi"] = cache(lambda: completed(plain()))

    @app.exception_handler(InputError)
    @app.exception_handler(RunFailed)
    async def refuse(request: Request, error: Exception) -> JSONResponse:
        detail = str(error).encode(errors="backslashreplace").decode()
        return JSONResponse({"detail": detail}, 503 if is_unreachable(error) else 400)

    @app.exception_handler(RequestValidationError)
    async def refuse_parameter(request: Request, error: RequestValidationError) -> JSONResponse:
        faults = (
            f"{fault['loc'][1]} = {fault['input']!r:.100} is not allowed: {fault['msg']}"
            for fault in error.errors()
        )
        return await refuse(request, InputError("; ".join(faults)))

    @app.get("/docs", include_in_schema=False)
    def docs() -> HTMLResponse:
        return HTMLResponse(reference_page(app.openapi()))

    @app.get("/", include_in_schema=False)
    def home() -> RedirectResponse:
        """Reached only if no other router has a front page."""
        return RedirectResponse("docs")

    return app


def serve(
    *,
    host: str = "127.0.0.1",
    port: int,
    token: str | None,
    ecologies: Mapping[str, Ecology],
    routers: Sequence[APIRouter] = (),
) -> None:
    """Answer until interrupted. Port 0 takes a free one. The URL goes to stderr once it can be used."""
    if token is None and not is_loopback(host):
        raise InputError(f"Other machines could reach {host!r}, so serving there needs a token.")
    app = create_app(ecologies=ecologies, token=token, routers=routers)
    family, shown = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {shown}:{port}: {error}") from None
    # Headers and body go out as two writes, and the second must not wait for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # An access log would hold the token of each ?token= request.
    config = uvicorn.Config(
        app, log_level="warning", access_log=False, ws="none", timeout_graceful_shutdown=2
    )
    # Each time that a short answer lets go of the interpreter, a long one may keep it for this long.
    sys.setswitchinterval(0.0005)
    with listener, contextlib.suppress(KeyboardInterrupt):
        say(f"Serving on http://{shown}:{listener.getsockname()[1]}")
        uvicorn.Server(config).run(sockets=[listener])
