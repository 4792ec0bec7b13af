"""The one request type that every front translates to. Parameters are named as in the OpenAI API."""

from typing import Annotated, Any, Self

import orjson
from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from bonsai.errors import RequestError

MOST_TOP_LOGPROBS = 20
# Ignoring one of these would give another answer than the one asked for.
_UNSUPPORTED_UNLESS: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "beam_width": (1,),
    "echo": (False,),
    "suffix": ("",),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "stop_token_ids": ([],),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto",),
}


class _Strict(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            return {name: value for name, value in fields.items() if value is not None}
        return fields


class Function(_Strict):
    name: str
    arguments: dict[str, Any] = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _from_json(cls, arguments: Any) -> Any:
        return orjson.loads(arguments or "{}") if isinstance(arguments, str) else arguments


class ToolCall(_Strict):
    function: Function


class Message(_Strict):
    role: Annotated[str, Field(pattern="^(system|user|assistant|tool)$")]
    content: str = ""
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("only text parts are supported")
        return "".join(part["text"] for part in content)


def _template_switch(name: str) -> Any:
    """Clients written for other servers send it inside chat_template_kwargs."""
    return Field(validation_alias=AliasChoices(name, AliasPath("chat_template_kwargs", name)))


class Request(_Strict):
    """A sampling parameter that is None takes the model's own default."""

    model: str | None = None
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)] | None = None
    prompt: str | Annotated[list[int], Field(fail_fast=True)] | None = None
    tools: list[dict[str, Any]] | None = None
    enable_thinking: Annotated[bool | None, _template_switch("enable_thinking")] = None
    preserve_thinking: Annotated[bool | None, _template_switch("preserve_thinking")] = None
    cache_salt: str = ""

    max_tokens: Annotated[
        int | None, Field(ge=1, validation_alias=AliasChoices("max_tokens", "max_completion_tokens"))
    ] = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=64)] = []
    ignore_eos: bool = False
    logprobs: bool | Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)] = False
    top_logprobs: Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)] = 0

    offline: bool = False
    slo_ms: Annotated[float, Field(ge=0)] | None = None
    timeout_ms: Annotated[float, Field(gt=0)] | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return ([stop] if stop else []) if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        if (self.messages is None) == (self.prompt is None):
            raise ValueError("give either messages or a prompt")
        return self

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to report; None if no logprobs are wanted."""
        if self.logprobs is False and not self.top_logprobs:
            return None
        return max(self.top_logprobs, 0 if self.logprobs is True else self.logprobs)


def parse_request(fields: dict[str, Any]) -> Request:
    """Unknown fields are ignored."""
    for name, harmless in _UNSUPPORTED_UNLESS.items():
        if fields.get(name) is not None and fields[name] not in harmless:
            raise RequestError("bad_request", f"{name} is not supported")
    try:
        return Request.model_validate(fields)
    except ValidationError as error:
        # A union reports once for each of its types, and the last is the most telling.
        errors = error.errors()
        found = [each for each in errors if each["loc"][:1] == errors[0]["loc"][:1]][-1]
        place = found["loc"] if found["loc"][:1] == ("messages",) else found["loc"][:1]
        cause = found["msg"].removeprefix("Value error, ")
        if place == ("prompt",):
            cause = "must be one text or one list of token ids"
        raise RequestError(
            "bad_request", f"{'.'.join(map(str, place))}: {cause}".removeprefix(": ")
        ) from None
