"""The routes."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated

import structlog
import trio
from pydantic import ConfigDict, Field
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, WebSocketRoute
from starlette.types import Receive, Scope, Send

from bonsai.engine.engine import Engine
from bonsai.engine.intake import prompt_tokens
from bonsai.engine.request import Strict, parse
from bonsai.errors import RequestError
from bonsai.schedule.planner import Sharing
from bonsai.server import anthropic, openai, responses
from bonsai.server.http_reply import body_of, request_of
from bonsai.server.metrics import Metrics
from bonsai.server.refusals import Json, refusal
from bonsai.server.static import FILES, static_file
from bonsai.server.websocket import serve_socket
from bonsai.server.wire import json_object

_log = structlog.get_logger()


async def _health(engine: Engine, http: Request) -> Response:
    if engine.failure:
        status = "stopping" if engine.failure.code == "stopping" else "failed"
        return Json({"status": status, "cause": engine.failure.message}, 503)
    loaded = engine.loaded
    serving = {"model": loaded.name, "device": loaded.device, "kernels": loaded.kernels}
    return Json({"status": "ok", **serving, "context": loaded.plan.context, "slots": loaded.plan.slots})


async def _cache(engine: Engine, http: Request) -> Response:
    if http.method == "DELETE":
        await engine.settle_cache(clear_first=True)
    return Json(engine.scheduler.pool.report())


class _Sharing(Strict):
    model_config = ConfigDict(extra="forbid")

    share: Annotated[float, Field(ge=0, le=100)]
    cap_ms: Annotated[float, Field(ge=0, le=600_000)]
    floor_ms: Annotated[float, Field(ge=0, le=600_000)]


async def _sharing(engine: Engine, http: Request) -> Response:
    planner = engine.scheduler.planner
    if http.method == "PATCH":
        changes = json_object(await http.body())
        kept = {name: max(value, 0) for name, value in planner.sharing._asdict().items()}
        planner.set_sharing(Sharing(**parse(_Sharing, kept | changes).model_dump()))
        _log.info("sharing changed", **planner.sharing._asdict())
    return Json(planner.sharing._asdict())


async def _tokenize(engine: Engine, http: Request) -> Response:
    fields = json_object(await http.body())
    request = request_of(http, {"prompt": fields.get("content")} | fields)  # llama.cpp's name for it
    engine.check_model(request.model)
    tokens = await trio.to_thread.run_sync(prompt_tokens, request, engine.loaded)
    return Json({"tokens": tokens, "count": len(tokens), "max_model_len": engine.loaded.plan.context})


class _Tokens(Strict):
    model: str | None = None
    tokens: Annotated[list[int], Field(fail_fast=True)]


async def _detokenize(engine: Engine, http: Request) -> Response:
    body, tokenizer = parse(_Tokens, await body_of(http, "tokens")), engine.loaded.tokenizer
    engine.check_model(body.model)
    tokenizer.check_ids("tokens", body.tokens)
    text = await trio.to_thread.run_sync(tokenizer.decode, body.tokens)
    return Json({"prompt": text, "content": text})


async def _refuse(http: Request, error: Exception) -> Response:
    if isinstance(error, RequestError):
        return refusal(http.url.path, error.code, str(error))
    if isinstance(error, HTTPException):
        response = refusal(http.url.path, "bad_request", error.detail, error.status_code)
        response.headers.update(error.headers or {})
        return response
    return Response(status_code=400)  # to a client that hung up while sending


_ROUTES: dict[tuple[str, str], Callable[[Engine, Request], Awaitable[Response]]] = {
    ("GET", "/health"): _health,
    ("GET DELETE", "/cache"): _cache,
    ("GET PATCH", "/sharing"): _sharing,
    ("POST", "/tokenize"): _tokenize,
    ("POST", "/detokenize"): _detokenize,
    ("GET", "/v1/models"): openai.models,
    ("GET", "/v1/models/{name:path}"): openai.models,
    ("POST", "/v1/completions"): openai.completions,
    ("POST", "/v1/chat/completions"): openai.chat_completions,
    ("POST", "/v1/responses"): responses.responses,
    ("POST", "/v1/messages"): anthropic.messages,
    ("POST", "/v1/messages/count_tokens"): anthropic.count_tokens,
}


def _stated_size(scope: Scope) -> int:
    stated = Headers(scope=scope).get("content-length", "")
    return int(stated) if stated.isdecimal() else 0


class App:
    """Answers 503 to everything but the page until it is given an engine."""

    def __init__(self) -> None:
        self.engine: Engine | None = None
        self._routes: Starlette | None = None
        self._answering = 0
        self._quiet = trio.lowlevel.ParkingLot()

    def open(self, engine: Engine) -> None:
        routes = [
            Route(path, partial(answer, engine), methods=methods.split())
            for (methods, path), answer in _ROUTES.items()
        ]
        routes.append(Route("/metrics", Metrics(engine).answer))
        self.engine = engine
        self._routes = Starlette(
            routes=[*routes, WebSocketRoute("/ws", partial(serve_socket, engine))],
            exception_handlers=dict.fromkeys((RequestError, HTTPException, ClientDisconnect), _refuse),
            max_body_size=engine.loaded.config.max_request_size,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._routes or refusal(scope["path"], "loading", "the model is still loading")
        is_page = scope["path"] in FILES and scope.get("method") in ("GET", "HEAD")
        if self.engine and _stated_size(scope) > (limit := self.engine.loaded.config.max_request_size):
            app = refusal(
                scope["path"], "bad_request", f"the body is over {limit:,} bytes (max_request_size)", 413
            )
        self._answering += 1
        try:
            await (static_file(scope["path"]) if is_page else app)(scope, receive, send)
        finally:
            self._answering -= 1
            if not self._answering:
                self._quiet.unpark_all()

    async def wait_until_quiet(self) -> None:
        """Until no request is being answered, and no socket is open."""
        if self._answering:
            await self._quiet.park()
