"""The OpenAI dialect."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from bonsai.engine.engine import Engine
from bonsai.engine.events import ChosenLogprob, Done, Failed, Logprob, Token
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


class _Reply(ABC):
    """What completions and chat completions share."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, request: Request, usage_apart: bool) -> None:
        self._head = {"id": self.id_prefix + uuid.uuid4().hex, "created": int(time.time()), "model": model}
        self._request = request
        self._usage_apart = usage_apart

    @abstractmethod
    def _text(self, tokens: list[Token], streamed: bool) -> dict[str, Any]: ...

    @abstractmethod
    def _logprobs(self, entries: list[ChosenLogprob]) -> dict[str, Any]: ...

    def whole(self, tokens: list[Token], done: Done) -> Any:
        return self._body(tokens, done.finish_reason, False) | {"usage": done.usage, "timings": done.timings}

    def streamed(self, event: Token | Done | Failed) -> Iterator[bytes]:
        if isinstance(event, Token):
            yield sse(self._body([event], None, True))
            return
        if isinstance(event, Failed):
            yield sse(error_body(STATUS[event.code], event.code, event.message))
        else:
            last = self._body([], event.finish_reason, True)
            if self._usage_apart:
                yield sse(last)
                last["choices"] = []
            yield sse(last | {"usage": event.usage, "timings": event.timings})
        yield b"data: [DONE]\n\n"

    def refusal(self, failure: Failed) -> Response:
        return error_response(STATUS[failure.code], failure.code, failure.message)

    def _body(self, tokens: list[Token], finish_reason: str | None, streamed: bool) -> dict[str, Any]:
        entries = [entry for token in tokens for entry in token.logprobs or ()]
        choice = {
            "index": 0,
            **self._text(tokens, streamed),
            "logprobs": None if self._request.alternatives is None else self._logprobs(entries),
            "finish_reason": finish_reason,
        }
        return self._head | {
            "object": self.chunk_object if streamed else self.whole_object,
            "choices": [choice],
        }


class _Completion(_Reply):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"
    _characters = 0  # of the reply so far

    def _text(self, tokens: list[Token], streamed: bool) -> dict[str, Any]:
        return {"text": "".join(token.text for token in tokens)}

    def _logprobs(self, entries: list[ChosenLogprob]) -> dict[str, Any]:
        prompt, offsets = self._request.prompt, []
        for entry in entries:
            offsets.append(self._characters + (len(prompt) if isinstance(prompt, str) else 0))
            self._characters += sum(byte & 0xC0 != 0x80 for byte in entry.bytes)
        return {
            "tokens": [_spelling(entry) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [
                {_spelling(each): each.logprob for each in (*entry.top_logprobs, entry)} for entry in entries
            ],
            "text_offset": offsets,
        }


class _ChatCompletion(_Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    _begun = False

    def _text(self, tokens: list[Token], streamed: bool) -> dict[str, Any]:
        message = {} if self._begun else {"role": "assistant", "content": ""}
        self._begun = True
        for channel, key in (("content", "content"), ("reasoning", "reasoning_content")):
            if text := "".join(token.text for token in tokens if token.channel == channel):
                message[key] = text
        return {"delta" if streamed else "message": message}

    def _logprobs(self, entries: list[ChosenLogprob]) -> dict[str, Any]:
        return {"content": entries}


def _spelling(entry: Logprob) -> str:
    """Parts of characters are spelled as bytes, so that no two share a key."""
    if entry.token.encode() == bytes(entry.bytes):
        return entry.token
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.bytes)


def _respond(engine: Engine, fields: dict[str, Any], needed: str, reply: type[_Reply]) -> Response:
    stream, options = fields.get("stream"), fields.get("stream_options")
    if fields.get(needed) is None:
        raise RequestError("bad_request", f"{needed} is missing")
    if not isinstance(stream, bool | None):
        raise RequestError("bad_request", "stream must be true or false")
    request = parse_request(fields)
    usage_apart = isinstance(options, dict) and bool(options.get("include_usage"))
    return JobResponse(engine.submit(request), reply(engine.loaded.name, request, usage_apart), bool(stream))


async def completions(engine: Engine, http: HttpRequest) -> Response:
    fields = json_object(await http.body())
    prompt = fields.get("prompt")
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        fields["prompt"] = prompt[0]  # a batch of one
    return _respond(engine, fields, "prompt", _Completion)


async def chat_completions(engine: Engine, http: HttpRequest) -> Response:
    return _respond(engine, json_object(await http.body()), "messages", _ChatCompletion)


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
