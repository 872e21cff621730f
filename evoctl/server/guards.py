"""What every request passes before it reaches a route: who may ask, and how large the request may be."""

import hashlib
import hmac
import ipaddress
import re
from urllib.parse import quote

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 16 * 2**20


def is_loopback(host: str) -> bool:
    """Names are never looked up: one that points here today can belong to anyone."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    """ASGI middleware. A route sees only admitted requests, with a whole body that is within the limit."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self.app = app
        self.secret = None if token is None else _digest(token)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        request = Request(scope, receive)
        try:
            cookie = self._admit(request)
            pending: list[Message] = [{"type": "http.request", "body": await _body(request)}]
        except HTTPException as refusal:
            response = JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)
            return await response(scope, receive, send)
        except ClientDisconnect:
            return None

        async def replay() -> Message:
            return pending.pop() if pending else await receive()

        async def reply(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers["X-Content-Type-Options"] = "nosniff"
                if cookie:
                    headers.append("Set-Cookie", cookie)
            await send(message)

        if cookie and request.method == "GET" and "text/html" in request.headers.get("accept", ""):
            # The token leaves the address bar. Two leading slashes would name another host.
            rest = request.url.remove_query_params("token").query
            target = "/" + quote(scope["path"].lstrip("/")) + (f"?{rest}" if rest else "")
            return await RedirectResponse(target, 303)(scope, replay, reply)
        return await self.app(scope, replay, reply)

    def _admit(self, request: Request) -> str | None:
        """Raises the refusal, or returns the cookie to set, if any."""
        host = request.headers.get("host", "")
        if self.secret is None:
            if not is_loopback(re.sub(r":\d+\Z", "", host).strip("[]")):
                raise HTTPException(403, f"Without a token, this server does not answer as {host!r:.100}.")
            _check_origin(request, host)
            return None
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(_digest(bearer.strip()), self.secret):
            return None
        # Browsers share a host's cookies among its ports, so each server needs a name of its own.
        name = f"evoctl-{_digest(host)[:8]}"
        if hmac.compare_digest(_digest(request.query_params.get("token", "")), self.secret):
            return f"{name}={self.secret}; Path=/; HttpOnly; SameSite=Lax"
        if hmac.compare_digest(_digest(request.cookies.get(name, "")), _digest(self.secret)):
            _check_origin(request, host)
            return None
        raise HTTPException(
            401,
            "This server needs its token: send `Authorization: Bearer TOKEN`, or add ?token=TOKEN once.",
            {"WWW-Authenticate": "Bearer"},
        )


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _check_origin(request: Request, host: str) -> None:
    """A page from elsewhere cannot read our answers, but its browser would still post for it."""
    origin = request.headers.get("origin")
    if origin is not None and origin.partition("://")[2].lower() != host.lower():
        raise HTTPException(403, f"This server takes no requests from pages of {origin!r:.100}.")


async def _body(request: Request) -> bytes:
    too_large = HTTPException(413, f"The body is past the limit of {MAX_BODY_BYTES:,} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)
