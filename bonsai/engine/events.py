"""What a request's client is told. Each request ends in exactly one Done or Failed."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from bonsai.errors import ErrorCode
from bonsai.text.reply import Channel

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True)
class Queued:
    type: ClassVar = "queued"
    position: int  # 1 is next


@dataclass(frozen=True)
class Progress:
    type: ClassVar = "progress"
    cached: int
    read: int
    total: int


@dataclass(frozen=True)
class Yielded(Progress):
    type: ClassVar = "yielded"
    reason: str


@dataclass(frozen=True)
class Logprob:
    id: int
    token: str
    bytes: list[int]
    logprob: float


@dataclass(frozen=True)
class ChosenLogprob(Logprob):
    top_logprobs: list[Logprob]


@dataclass(frozen=True)
class Token:
    type: ClassVar = "token"
    text: str
    channel: Channel
    logprobs: list[ChosenLogprob] | None = None
    index: int = 0


@dataclass(frozen=True)
class PromptDetails:
    cached_tokens: int


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


@dataclass(frozen=True)
class Timings:
    queue_ms: float
    read_ms: float
    first_token_ms: float
    decode_ms: float
    tokens_per_second: float
    kv_matched_tokens: int
    state_restored_tokens: int


@dataclass(frozen=True)
class Done:
    type: ClassVar = "done"
    finish_reason: FinishReason
    usage: Usage
    timings: Timings


@dataclass(frozen=True)
class Failed:
    type: ClassVar = "error"
    code: ErrorCode
    message: str


Event = Queued | Progress | Token | Done | Failed
