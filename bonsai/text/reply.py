"""From generated tokens to the text that a client sees."""

import codecs
from collections.abc import Sequence
from typing import Literal

from bonsai.text.tokenizer import Tokenizer

Channel = Literal["content", "reasoning"]


class StopStrings:
    """Passes text on up to the first stop string, holding back what might become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.found = False

    def feed(self, more: str) -> str:
        text = self.held + more
        # The one that ends first wins, so that the way the text is split makes no difference.
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            self.found, self.held = True, ""
            return text[: min(matches)[1]]
        safe = next(
            start
            for start in range(len(text) + 1)
            if start == len(text) or any(stop.startswith(text[start:]) for stop in self._stops)
        )
        self.held = text[safe:]
        return text[:safe]


class ReplyText:
    """Whole characters, with a chat's reasoning apart from its content."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], chat_prompt: Sequence[int] | None) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = StopStrings(stops)
        self._opens = tokenizer.markup.get("<think>") if chat_prompt else None
        self._closes = tokenizer.markup.get("</think>")
        self.channel: Channel = "content"
        self._strip_newlines = False
        for token in reversed(chat_prompt or ()):
            if token == self._opens:
                self.channel = "reasoning"
            if tokenizer.token_bytes(token).strip():
                break

    @property
    def stopped(self) -> bool:
        return self._stops.found

    def push(self, token: int) -> tuple[Channel, str]:
        channel = self.channel
        opens, self._opens = self._opens, None  # only a reply's first token can open its reasoning
        if token == opens or (token == self._closes and channel == "reasoning"):
            self.channel = "reasoning" if token == opens else "content"
            self._strip_newlines = True
            return "reasoning", self._decoder.decode(b"", final=True)
        data = b"" if self._tokenizer.is_control(token) else self._tokenizer.token_bytes(token)
        return channel, self._release(self._decoder.decode(data))

    def finish(self) -> tuple[Channel, str]:
        if self.stopped:
            return self.channel, ""
        return self.channel, self._release(self._decoder.decode(b"", final=True)) + self._stops.held

    def _release(self, text: str) -> str:
        if self._strip_newlines:
            text = text.lstrip("\n")
            self._strip_newlines = not text
        return self._stops.feed(text) if self.channel == "content" else text
