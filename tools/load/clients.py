"""One request, sent over our WebSocket or to any OpenAI-style server, and what became of it."""

import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import httpx
import orjson
import trio
from websockets.exceptions import WebSocketException
from websockets.trio.client import connect


@dataclass
class Record:
    label: str
    sent_s: float
    token_times_s: list[float] = field(default_factory=list)
    ended_s: float = 0.0
    content: str = ""
    usage: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    answering: trio.Event = field(default_factory=trio.Event)  # set at the first token, or at the end

    def add_text(self, content: str) -> None:
        self.token_times_s.append(trio.current_time())
        self.content += content
        self.answering.set()

    @property
    def first_token_s(self) -> float:
        return (self.token_times_s or [self.ended_s])[0] - self.sent_s

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.token_times_s)]

    @property
    def completion_tokens(self) -> int:
        return int(self.usage.get("completion_tokens", len(self.token_times_s)))


Send = Callable[[dict[str, Any], Record], Awaitable[None]]
FAULTS = (OSError, httpx.HTTPError, WebSocketException, orjson.JSONDecodeError)


@asynccontextmanager
async def open_client(url: str, api_key: str | None = None) -> AsyncIterator[Send]:
    headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
    if url.startswith("ws"):
        yield partial(_over_websocket, url.rstrip("/").removesuffix("/ws") + "/ws", headers)
        return
    base = url.rstrip("/").removesuffix("/v1") + "/v1"
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(
        base_url=base, headers=headers, limits=limits, timeout=None, trust_env=False
    ) as http:
        yield partial(_over_http, http)


async def _over_websocket(url: str, headers: dict[str, str], fields: dict[str, Any], record: Record) -> None:
    async with connect(
        url, additional_headers=headers, proxy=None, compression=None, max_queue=None
    ) as socket:
        await socket.send(orjson.dumps({"type": "generate", "id": 1, **fields}), text=True)
        while (frame := orjson.loads(await socket.recv()))["type"] not in ("done", "error"):
            if frame["type"] == "token":
                record.add_text(frame["text"] if frame["channel"] == "content" else "")
        record.usage, record.error = frame.get("usage", {}), frame.get("code")


async def _over_http(http: httpx.AsyncClient, fields: dict[str, Any], record: Record) -> None:
    path = "/chat/completions" if "messages" in fields else "/completions"
    body = fields | {"stream": True, "stream_options": {"include_usage": True}}
    async with http.stream("POST", path, json=body) as response:
        if response.status_code != 200:
            record.error = f"HTTP {response.status_code}"
            return
        finished, pending = False, b""
        # Not aiter_lines, which also splits at the likes of U+2028 inside the JSON.
        async for data in response.aiter_bytes():
            *lines, pending = (pending + data).split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                    finished |= _take_chunk(orjson.loads(line[5:]), record)
    if not finished:
        record.error = record.error or "cut off"


def _take_chunk(chunk: dict[str, Any], record: Record) -> bool:
    """Whether it holds a finish reason."""
    record.usage = chunk.get("usage") or record.usage
    if chunk.get("error"):
        record.error = str(chunk["error"].get("code"))
    choice = (chunk.get("choices") or [{}])[0]
    delta = choice.get("delta") or {}
    content = choice.get("text") or delta.get("content") or ""
    if content or delta.get("reasoning_content"):
        record.add_text(content)
    return bool(choice.get("finish_reason"))
