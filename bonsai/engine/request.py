"""The one request type that every front translates to. Parameters are named as in the OpenAI API."""

from contextlib import suppress
from functools import cached_property
from typing import Annotated, Any, Literal, Self, TypeVar

import orjson
from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from bonsai.errors import BadRequestError

MOST_TOP_LOGPROBS = 20
# Ignoring one of these would give another answer than the one asked for.
_UNSUPPORTED = ("suffix", "audio", "functions", "web_search_options", "previous_response_id", "conversation")
_Count = Annotated[int, Field(ge=1)]
_Name = Annotated[str, Field(pattern=r"^[^\s<>]{1,128}$")]


class Strict(BaseModel):
    """Unknown fields are ignored."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            return {name: value for name, value in fields.items() if value is not None}
        return fields


def own_tools(tools: Any) -> Any:
    for tool in tools if isinstance(tools, list) else ():
        kind = tool.get("type") if isinstance(tool, dict) else None
        if kind not in (None, "function", "namespace") and "input_schema" not in tool:
            raise ValueError(f"only function tools are supported, not {str(kind)[:40]}")
    return tools


def text_of_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts: list[Any] = [
        part.get("text", part.get("refusal")) if isinstance(part, dict) else part for part in content
    ]
    for part, text in zip(content, texts, strict=True):
        if not isinstance(text, str):
            kind = part.get("type") if isinstance(part, dict) else part
            raise ValueError(f"only text is supported, not {str(kind)[:40]}")
    return "\n".join(texts)


class Function(Strict):
    name: str
    arguments: dict[str, Any] = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _as_object(cls, arguments: Any) -> Any:
        """One malformed call in its history must not end a conversation."""
        with suppress(orjson.JSONDecodeError):
            arguments = orjson.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
        return arguments if isinstance(arguments, dict) else {"arguments": arguments}


class PastCall(Strict):
    id: Any = None
    function: Function


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str = ""
    reasoning_content: Annotated[
        str | None, Field(validation_alias=AliasChoices("reasoning_content", "reasoning"))
    ] = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: Any = None

    _join_parts = field_validator("content", mode="before")(text_of_parts)


class _Declaration(Strict):
    name: _Name
    parameters: dict[str, Any] = {}


class _Tool(Strict):
    type: Literal["function"] = "function"
    function: _Declaration


class _NamedSchema(Strict):
    value: Annotated[dict[str, Any], Field(validation_alias="schema")]


class _Format(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None


def _for_template(name: str) -> Any:
    """Clients written for other servers send it inside chat_template_kwargs."""
    return Field(validation_alias=AliasChoices(name, AliasPath("chat_template_kwargs", name)))


class Request(Strict):
    """A sampling parameter that is None takes the model's own default."""

    model: str | None = None
    request_id: Annotated[str, Field(pattern=r"^[!-~]{1,128}$")] | None = None
    messages: Annotated[list[Message], Field(min_length=1, max_length=16_384, fail_fast=True)] | None = None
    prompt: str | Annotated[list[int], Field(fail_fast=True)] | None = None
    continue_final_message: bool = False
    cache_salt: str = ""

    enable_thinking: Annotated[bool | None, _for_template("enable_thinking")] = None
    preserve_thinking: Annotated[bool | None, _for_template("preserve_thinking")] = None
    reasoning_effort: Annotated[str | None, _for_template("reasoning_effort")] = None
    reasoning_budget: Annotated[int, Field(ge=0)] | None = None

    # The template gets the tools as they were sent, and the parser as they were checked.
    tools: Annotated[list[dict[str, Any]], Field(max_length=1024)] | None = None
    declared: Annotated[
        list[_Tool], Field(validation_alias="tools", fail_fast=True), BeforeValidator(own_tools)
    ] = []
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    response_format: _Format | None = None

    n: Annotated[_Count, Field(validation_alias=AliasChoices("num_return_sequences", "n"))] = 1
    best_of: _Count | None = None
    beam_width: _Count = 1
    echo: bool = False
    max_tokens: Annotated[
        int | None, Field(ge=0, validation_alias=AliasChoices("max_completion_tokens", "max_tokens"))
    ] = None
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=64)] = []
    stop_token_ids: Annotated[list[int], Field(max_length=1024)] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: bool | Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)] = False
    top_logprobs: Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)] = 0

    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=10)] = 1
    logit_bias: Annotated[
        dict[Annotated[int, Field(strict=False)], Annotated[float, Field(ge=-100, le=100)]],
        Field(max_length=1024),
    ] = {}

    offline: bool = False
    slo_ms: Annotated[float, Field(ge=0)] | None = None
    timeout_ms: Annotated[float, Field(gt=0)] | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return ([stop] if stop else []) if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        format_type = self.response_format and self.response_format.type
        for wrong, cause in (
            ((self.messages is None) == (self.prompt is None), "give either messages or a prompt"),
            (self.echo and self.prompt is None, "echo needs a prompt"),
            (
                self.max_tokens == 0 and not (self.echo and self.beam_width == 1),
                "max_tokens must be at least 1",
            ),
            (self.beam_width > 1 and self.best_of not in (None, 1), "give either best_of or beam_width"),
            (self.branches < self.n, "n (num_return_sequences) is more than best_of or beam_width"),
            (self.must_call and not self.callable_tools, "tool_choice asks for a tool that is not in tools"),
            (
                format_type == "json_schema" and self.schema_wanted is None,
                "response_format lacks json_schema",
            ),
        ):
            if wrong:
                raise ValueError(cause)
        return self

    @property
    def branches(self) -> int:
        """The replies that are made, of which `n` are returned."""
        return self.beam_width if self.beam_width > 1 else self.best_of or self.n

    @property
    def thinks(self) -> bool | None:
        off = (self.reasoning_effort or "").lower() == "none" or self.reasoning_budget == 0
        return False if off or self.continue_final_message else self.enable_thinking

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to report; None if no logprobs are wanted."""
        if self.logprobs is False and not self.top_logprobs:
            return None
        return max(self.top_logprobs, 0 if self.logprobs is True else self.logprobs)

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def may_call_again(self) -> bool:
        return self.parallel_tool_calls and not isinstance(self.tool_choice, _Tool)

    @cached_property
    def callable_tools(self) -> dict[str, dict[str, Any]]:
        """Their parameters, by name."""
        tools = {tool.function.name: tool.function.parameters for tool in self.declared}
        if isinstance(self.tool_choice, _Tool):
            return {name: each for name, each in tools.items() if name == self.tool_choice.function.name}
        return {} if self.tool_choice == "none" else tools

    @property
    def schema_wanted(self) -> dict[str, Any] | None:
        if not (wanted := self.response_format) or wanted.type == "text":
            return None
        if wanted.type == "json_object":
            return {"type": "object"}
        return wanted.json_schema.value if wanted.json_schema else None


_Parsed = TypeVar("_Parsed", bound=Strict)


def parse(kind: type[_Parsed], fields: dict[str, Any]) -> _Parsed:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        # A union reports once for each of its types, and the last is the most telling.
        errors = error.errors()
        found = [each for each in errors if each["loc"][:1] == errors[0]["loc"][:1]][-1]
        place = [
            str(part)[:40]
            for part in found["loc"]
            if isinstance(part, int) or part.replace("_", "a").isalnum()
        ]
        cause = found["msg"].removeprefix("Value error, ")
        if place[:1] == ["prompt"]:
            place, cause = ["prompt"], "must be one text or one list of token ids"
        elif place[:1] == ["tool_choice"]:
            place, cause = ["tool_choice"], "must be auto, none, required or one of the tools"
        raise BadRequestError(f"{'.'.join(place)}: {cause}".removeprefix(": ")) from None


def parse_request(fields: dict[str, Any]) -> Request:
    for name in _UNSUPPORTED:
        if fields.get(name):
            raise BadRequestError(f"{name} is not supported")
    return parse(Request, fields)
