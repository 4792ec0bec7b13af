"""What the scheduler did and when, for whoever watches. It holds no one's text."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import trio

from bonsai.engine.job import now_ms

_BACKLOG = 1024  # a watcher that falls further behind misses entries


class Timeline:
    def __init__(self) -> None:
        self._start_ms = now_ms()
        self._watchers: set[trio.MemorySendChannel[dict[str, Any]]] = set()

    @contextmanager
    def watch(self) -> Iterator[trio.MemoryReceiveChannel[dict[str, Any]]]:
        send, receive = trio.open_memory_channel[dict[str, Any]](_BACKLOG)
        self._watchers.add(send)
        try:
            yield receive
        finally:
            self._watchers.remove(send)

    def record(self, event: str, **fields: Any) -> None:
        for watcher in self._watchers:
            with suppress(trio.WouldBlock):
                watcher.send_nowait({"event": event, "at_ms": round(now_ms() - self._start_ms, 1), **fields})
