"""For the dialects whose reply is a row of blocks: reasoning, text and calls."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from bonsai.engine.events import Done, Event, Failed, Output, Token, ToolCall
from bonsai.engine.job import Job
from bonsai.server.http_reply import sse

Frame = dict[str, Any]  # its `type` also names its server-sent event


@dataclass
class Block:
    index: int
    kind: str  # reasoning, content or call
    call_id: str = ""
    name: str = ""
    text: str = ""  # or the arguments
    status: str = "in_progress"  # then completed, or incomplete if it was cut off


class BlockDialect(ABC):
    streams_overflow: ClassVar[bool] = False

    def __init__(self, model: str, job: Job) -> None:
        self._model, self._job = model, job
        self._blocks: list[Block] = []

    @abstractmethod
    def _start(self) -> Iterator[Frame]: ...

    @abstractmethod
    def _beat(self) -> Frame: ...

    @abstractmethod
    def _open(self, block: Block) -> Iterator[Frame]: ...

    @abstractmethod
    def _add(self, block: Block, text: str) -> Iterator[Frame]: ...

    @abstractmethod
    def _close(self, block: Block) -> Iterator[Frame]: ...

    @abstractmethod
    def _end(self, event: Done | Failed) -> Iterator[Frame]: ...

    @abstractmethod
    def _result(self, done: Done) -> Any: ...

    def _encode(self, frame: Frame) -> bytes:
        return sse(frame, frame["type"])

    def whole(self, events: list[Event]) -> Any:
        *outputs, done = events
        assert isinstance(done, Done)
        for event in (*outputs, done):
            list(self._frames(event))
        return self._result(done)

    def opening(self) -> Iterator[bytes]:
        return map(self._encode, self._start())

    def heartbeat(self) -> bytes:
        """An event, as some clients' idle timers ignore comments."""
        return self._encode(self._beat())

    def streamed(self, event: Output | Done | Failed) -> Iterator[bytes]:
        return map(self._encode, self._frames(event))

    def _frames(self, event: Event) -> Iterator[Frame]:
        last = self._blocks[-1] if self._blocks else None
        if isinstance(event, ToolCall):
            assert last
            last.status = "completed"
        elif isinstance(event, Done | Failed):
            if (
                last
                and last.status == "in_progress"
                and (isinstance(event, Failed) or event.finish_reason == "length")
            ):
                last.status = "incomplete"
            yield from self._leave(last) if isinstance(event, Done) else ()
            yield from self._end(event)
        elif isinstance(event, Output) and (
            text := event.text if isinstance(event, Token) else event.arguments
        ):
            number = len(self._blocks)
            block = (
                Block(number, event.channel)
                if isinstance(event, Token)
                else Block(number, "call", event.call_id, event.name)
            )
            if not last or (last.kind, last.call_id) != (block.kind, block.call_id):
                yield from self._leave(last)
                self._blocks.append(last := block)
                yield from self._open(block)
            last.text += text
            yield from self._add(last, text)

    def _leave(self, block: Block | None) -> Iterator[Frame]:
        if block:
            if block.status == "in_progress":
                block.status = "incomplete" if block.kind == "call" else "completed"
            yield from self._close(block)
