"""From generated tokens to the reasoning, content and tool calls that a client sees."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from bonsai.text.scan import split_at
from bonsai.text.tokenizer import Tokenizer
from bonsai.text.tool_calls import CallParser, CallPart, Schemas

Channel = Literal["content", "reasoning"]


@dataclass(frozen=True)
class Text:
    channel: Channel
    text: str


def opens_reasoning(tokenizer: Tokenizer, chat_prompt: Sequence[int]) -> bool:
    last = next((token for token in reversed(chat_prompt) if tokenizer.token_bytes(token).strip()), None)
    return last is not None and last == tokenizer.markup.get("<think>")


class ReplyText:
    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        stops: Sequence[str] = (),
        tools: Schemas | None = None,
        chat: bool = False,
        reasoning: bool = False,  # at the start
        skip_control: bool = True,
    ) -> None:
        self._tokenizer, self._stops, self._skip_control = tokenizer, stops, skip_control
        self._tools = tools or {}
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._opens = tokenizer.markup.get("<think>") if chat else None
        self._closes = tokenizer.markup.get("</think>")
        self._calls = CallParser(self._tools)
        self._strip_newlines = False
        self._held = ""  # content that may become a stop string, or reasoning that may be the turn's calls
        self._held_calls: list[CallPart] = []
        self.channel: Channel = "reasoning" if reasoning else "content"
        self.stop: str | None = None  # the string that ended it

    @property
    def can_be_interrupted(self) -> bool:
        """Not inside a character, nor inside or right after a call."""
        return not self._decoder.getstate()[0] and not self._held.strip()

    @property
    def may_reason(self) -> bool:
        return self.channel == "reasoning" or self._opens is not None

    def push(self, token: int) -> list[Text | CallPart]:
        opens, self._opens = self._opens, None  # only a reply's first token can open its reasoning
        if token == opens or (token == self._closes and self.channel == "reasoning"):
            rest = self._held + self._decoder.decode(b"", final=True)
            self.channel = "reasoning" if token == opens else "content"
            self._strip_newlines, self._held, self._held_calls, self._calls = (
                True,
                "",
                [],
                CallParser(self._tools),
            )
            return [Text("reasoning", rest)] if rest else []
        hidden = self._skip_control and self._tokenizer.is_control(token)
        return self._take(self._decoder.decode(b"" if hidden else self._tokenizer.token_bytes(token)))

    def finish(self, cut_off: bool) -> list[Text | CallPart]:
        out = [] if self.stop else self._take(self._decoder.decode(b"", final=True))
        if self.stop:
            return out
        rest = self._calls.finish(cut_off)
        if self.channel == "content":
            out += self._content(rest)
        elif calls := self._held_calls + [part for part in rest if isinstance(part, CallPart)]:
            return [*out, *calls]  # the model went straight from its reasoning to them
        return [*out, Text(self.channel, self._held)] if self._held else out

    def _take(self, text: str) -> list[Text | CallPart]:
        if self._strip_newlines:
            text = text.lstrip("\n")
            self._strip_newlines = not text
        return self._content(self._calls.feed(text)) if self.channel == "content" else self._reasoning(text)

    def _content(self, parts: list[str | CallPart]) -> list[Text | CallPart]:
        out: list[Text | CallPart] = []
        for part in parts:
            if isinstance(part, str):
                text, self.stop, self._held = split_at(self._held + part, self._stops)
            else:
                text, self._held = self._held, ""
            out += [Text("content", text)] if text else []
            if self.stop:
                self._held = ""
                break
            out += [part] if isinstance(part, CallPart) else []
        return out

    def _reasoning(self, text: str) -> list[Text | CallPart]:
        """A call here is only a draft, unless the turn ends with it."""
        released = ""
        for character in text:
            self._held += character
            for part in self._calls.feed(character):
                self._held_calls = [*self._held_calls, part] if isinstance(part, CallPart) else []
            if not (self._held_calls or self._calls.in_call):
                cut = len(self._held) - len(self._calls.pending.lstrip())
                released, self._held = released + self._held[:cut], self._held[cut:]
        return [Text("reasoning", released)] if released else []
