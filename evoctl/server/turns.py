"""Long answers take turns, so that short ones always find a thread and the interpreter."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator

import anyio
from fastapi import HTTPException, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from starlette.types import Message, Receive, Scope, Send

LONG_ROWS = 2_000
"""An answer that reads or gives more rows than this is long."""
AT_ONCE = 4
WAIT_SECONDS = 2
"""For a turn. A refusal at once would only be asked again at once."""
_STALLED_SECONDS = 60

Pieces = Callable[[], Iterable[str]]


class Turns:
    def __init__(self) -> None:
        self._places = asyncio.Semaphore(AT_ONCE)
        self._thread = anyio.CapacityLimiter(1)

    async def answer(self, rows: int, pieces: Pieces, media_type: str = "application/json") -> Response:
        """`pieces` does the work, and raises any refusal before it returns."""
        if rows <= LONG_ROWS:
            return Response(await run_in_threadpool(lambda: "".join(pieces())), media_type=media_type)
        try:
            await asyncio.wait_for(self._places.acquire(), WAIT_SECONDS)
        except TimeoutError:
            message = f"The server is busy with its limit of {AT_ONCE} long answers about runs. Try again."
            raise HTTPException(429, message, {"Retry-After": "5"}) from None
        try:
            made = await anyio.to_thread.run_sync(pieces, limiter=self._thread)
        except BaseException:
            self._places.release()
            raise
        return _LongAnswer(self._in_turn(iter(made)), media_type, self._places.release)

    async def _in_turn(self, pieces: Iterator[str]) -> AsyncIterator[str]:
        while (piece := await anyio.to_thread.run_sync(next, pieces, None, limiter=self._thread)) is not None:
            yield piece


class _LongAnswer(StreamingResponse):
    """It gives its place back however it ends, and a client that stops reading cannot keep it."""

    def __init__(self, pieces: AsyncIterator[str], media_type: str, release: Callable[[], None]) -> None:
        super().__init__(pieces, media_type=media_type)
        self._release = release

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def in_time(message: Message) -> None:
            await asyncio.wait_for(send(message), _STALLED_SECONDS)

        try:
            await super().__call__(scope, receive, in_time)
        finally:
            self._release()
