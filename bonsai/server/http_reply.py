"""Answering an HTTP request from a job, whole or as server-sent events, in any dialect."""

from collections.abc import Iterable
from typing import Any, Protocol

import orjson
import trio
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from bonsai.engine.events import Done, Failed, Token
from bonsai.engine.job import Job
from bonsai.errors import ErrorCode

STATUS: dict[ErrorCode, int] = {
    "bad_request": 400,
    "context_length_exceeded": 400,
    "unknown_model": 404,
    "overloaded": 429,
    "timeout": 504,
    "slow_client": 408,
    "internal": 500,
}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Json(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return orjson.dumps(content)


class Dialect(Protocol):
    def whole(self, tokens: list[Token], done: Done) -> Any: ...
    def streamed(self, event: Token | Done | Failed) -> Iterable[bytes]: ...
    def refusal(self, failure: Failed) -> Response: ...


def sse(data: Any) -> bytes:
    return b"data: " + orjson.dumps(data) + b"\n\n"


class JobResponse(Response):
    def __init__(self, job: Job, dialect: Dialect, stream: bool) -> None:
        self._job, self._dialect, self._stream = job, dialect, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._cancel_on_disconnect, receive)
                response = await (self._send_stream(send) if self._stream else self._gather())
                nursery.cancel_scope.cancel()
        finally:
            self._job.cancel()
        if response:
            await response(scope, receive, send)

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._job.cancel()

    async def _gather(self) -> Response:
        events = [event async for event in self._job if isinstance(event, Token | Done | Failed)]
        if isinstance(end := events[-1], Failed):
            return self._dialect.refusal(end)
        assert isinstance(end, Done)
        return Json(self._dialect.whole([event for event in events if isinstance(event, Token)], end))

    async def _send_stream(self, send: Send) -> Response | None:
        """Returns a plain response instead if the request is refused before the stream begins."""
        started = False
        async for event in self._job:
            if not started:
                if isinstance(event, Failed):
                    return self._dialect.refusal(event)
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                started = True
            if isinstance(event, Token | Done | Failed):
                body = b"".join(self._dialect.streamed(event))
            else:
                body = b": %s %s\n\n" % (event.type.encode(), orjson.dumps(event))
            await send({"type": "http.response.body", "body": body, "more_body": True})
        await send({"type": "http.response.body"})
        return None
