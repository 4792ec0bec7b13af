"""A request's events, gathered into one result."""

from collections.abc import Iterable
from dataclasses import dataclass

from bonsai.engine.events import ChosenLogprob, Done, Event, FinishReason, Timings, Token, ToolCall, Usage


@dataclass(frozen=True)
class Choice:
    text: str
    reasoning: str
    tool_calls: list[ToolCall]  # without one that was cut off
    logprobs: list[ChosenLogprob]
    finish_reason: FinishReason


@dataclass(frozen=True)
class Reply:
    id: str
    choices: list[Choice]
    usage: Usage
    timings: Timings

    @property
    def text(self) -> str:
        return self.choices[0].text


def gather(request_id: str, events: Iterable[Event]) -> Reply:
    *outputs, done = events
    assert isinstance(done, Done)
    choices = []
    for index, ending in enumerate(done.endings):
        tokens = [event for event in outputs if isinstance(event, Token) and event.index == index]
        text, reasoning = (
            "".join(each.text for each in tokens if each.channel == name) for name in ("content", "reasoning")
        )
        calls = [event for event in outputs if isinstance(event, ToolCall) and event.index == index]
        logprobs = [entry for token in tokens for entry in token.logprobs or ()]
        choices.append(Choice(text, reasoning, calls, logprobs, ending.finish_reason))
    return Reply(request_id, choices, done.usage, done.timings)
