"""The routes."""

from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, WebSocketRoute
from starlette.types import Receive, Scope, Send

from bonsai.engine.engine import Engine
from bonsai.errors import RequestError
from bonsai.server import openai
from bonsai.server.http_reply import STATUS, Json
from bonsai.server.websocket import serve_socket


async def _health(engine: Engine, http: Request) -> Response:
    if engine.failure:
        return Json({"status": "failed", "cause": engine.failure}, 503)
    loaded = engine.loaded
    return Json(
        {
            "status": "ok",
            "model": loaded.name,
            "device": loaded.device,
            "kernels": loaded.kernels,
            "context": loaded.plan.context,
            "slots": loaded.plan.slots,
        }
    )


async def _cache(engine: Engine, http: Request) -> Response:
    if http.method == "DELETE":
        await engine.settle_cache(clear_first=True)
    return Json(engine.scheduler.pool.report())


async def _refuse(http: Request, error: Exception) -> Response:
    if isinstance(error, RequestError):
        return openai.error_response(STATUS[error.code], error.code, str(error))
    if isinstance(error, HTTPException):
        return openai.error_response(error.status_code, "bad_request", error.detail)
    return Response(status_code=400)  # to a client that hung up while sending


def _routes(engine: Engine) -> Starlette:
    return Starlette(
        routes=[
            Route("/health", partial(_health, engine)),
            Route("/cache", partial(_cache, engine), methods=["GET", "DELETE"]),
            Route("/v1/models", partial(openai.models, engine)),
            Route("/v1/completions", partial(openai.completions, engine), methods=["POST"]),
            Route("/v1/chat/completions", partial(openai.chat_completions, engine), methods=["POST"]),
            WebSocketRoute("/ws", partial(serve_socket, engine)),
        ],
        exception_handlers=dict.fromkeys((RequestError, HTTPException, ClientDisconnect), _refuse),
        max_body_size=engine.loaded.config.max_request_size,
    )


class App:
    """Answers 503 to everything until it is given an engine."""

    def __init__(self) -> None:
        self.engine: Engine | None = None
        self._routes: Starlette | None = None

    def open(self, engine: Engine) -> None:
        self.engine, self._routes = engine, _routes(engine)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._routes or openai.error_response(503, "loading", "the model is still loading")
        await app(scope, receive, send)
