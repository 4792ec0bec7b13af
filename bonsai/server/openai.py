"""The OpenAI dialect."""

import time
import uuid
from collections.abc import Iterator
from typing import Any

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from bonsai.engine.engine import Engine
from bonsai.engine.events import Done, Failed, Logprob, Token
from bonsai.engine.request import Request, parse_request
from bonsai.errors import RequestError
from bonsai.server.http_reply import STATUS, JobResponse, Json, sse
from bonsai.server.wire import json_object


def error_body(status: int, code: str, message: str) -> dict[str, Any]:
    kind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def error_response(status: int, code: str, message: str) -> Response:
    return Json(
        error_body(status, code, message), status, {"retry-after": "1"} if status in (429, 503) else None
    )


class _Completion:
    def __init__(self, model: str, request: Request, usage_apart: bool) -> None:
        self._head = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._with_logprobs = request.alternatives is not None
        self._usage_apart = usage_apart
        self._offset = len(request.prompt) if isinstance(request.prompt, str) else 0

    def whole(self, tokens: list[Token], done: Done) -> Any:
        return self._body(tokens, done.finish_reason) | {"usage": done.usage, "timings": done.timings}

    def streamed(self, event: Token | Done | Failed) -> Iterator[bytes]:
        if isinstance(event, Token):
            yield sse(self._body([event], None))
            return
        if isinstance(event, Failed):
            yield sse(error_body(STATUS[event.code], event.code, event.message))
        elif self._usage_apart:
            yield sse(self._body([], event.finish_reason))
            yield sse(self.whole([], event) | {"choices": []})
        else:
            yield sse(self.whole([], event))
        yield b"data: [DONE]\n\n"

    def refusal(self, failure: Failed) -> Response:
        return error_response(STATUS[failure.code], failure.code, failure.message)

    def _body(self, tokens: list[Token], finish_reason: str | None) -> dict[str, Any]:
        choice = {
            "index": 0,
            "text": "".join(token.text for token in tokens),
            "logprobs": self._logprobs(tokens) if self._with_logprobs else None,
            "finish_reason": finish_reason,
        }
        return self._head | {"choices": [choice]}

    def _logprobs(self, tokens: list[Token]) -> dict[str, Any]:
        entries = [entry for token in tokens for entry in token.logprobs or ()]
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in entry.bytes)  # characters begun
        return {
            "tokens": [_spelling(entry) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [
                {_spelling(each): each.logprob for each in (*entry.top_logprobs, entry)} for entry in entries
            ],
            "text_offset": offsets,
        }


def _spelling(entry: Logprob) -> str:
    """Parts of characters are spelled as bytes, so that no two share a key."""
    if entry.token.encode() == bytes(entry.bytes):
        return entry.token
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.bytes)


async def completions(engine: Engine, http: HttpRequest) -> Response:
    fields = json_object(await http.body())
    prompt, stream, options = fields.get("prompt"), fields.get("stream"), fields.get("stream_options")
    if prompt is None:
        raise RequestError("bad_request", "prompt is missing")
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        fields["prompt"] = prompt[0]  # a batch of one
    if not isinstance(stream, bool | None):
        raise RequestError("bad_request", "stream must be true or false")
    request = parse_request(fields)
    usage_apart = isinstance(options, dict) and bool(options.get("include_usage"))
    return JobResponse(
        engine.submit(request), _Completion(engine.loaded.name, request, usage_apart), bool(stream)
    )


async def models(engine: Engine, http: HttpRequest) -> Response:
    loaded = engine.loaded
    entry = {
        "id": loaded.name,
        "object": "model",
        "created": 0,
        "owned_by": "bonsai",
        "max_model_len": loaded.plan.context,
    }
    return Json({"object": "list", "data": [entry]})
