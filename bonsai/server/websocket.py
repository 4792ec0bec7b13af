"""`/ws`: many requests at once on one socket, told apart by the client's ids (docs/api.md)."""

from contextlib import suppress
from functools import partial
from typing import Any

import orjson
import trio
from starlette.websockets import WebSocket, WebSocketDisconnect

from bonsai.engine.events import Done, Event, Failed
from bonsai.engine.job import Job
from bonsai.engine.request import Request
from bonsai.engine.strict import parse
from bonsai.engine.timeline import Entry
from bonsai.errors import BadRequestError, OverloadedError, RequestError
from bonsai.host.host import Host
from bonsai.server.request_log import log_refusal, sender_of
from bonsai.server.wire import json_object, run_by_size

RequestId = str | int
_MAX_ID_LENGTH = 256
_STATE_EVERY_S = 0.5
# Close codes
_GOING_AWAY = 1001
_INTERNAL_ERROR = 1011


class Session:
    """One socket. A task reads its frames, and each request has a task that relays its events."""

    def __init__(self, host: Host, socket: WebSocket, nursery: trio.Nursery) -> None:
        self._host = host
        self._socket = socket
        self._nursery = nursery
        self._jobs: dict[RequestId, Job] = {}
        self._wants_events: bool | None = None  # None until it watches
        self._watching = trio.CancelScope()
        self._closed = False
        self._relays: set[trio.Event] = set()  # each is set when its request's last frame has gone

    async def read_frames(self) -> None:
        try:
            # Sends to a client that has gone still succeed; only receiving tells.
            while True:
                message = await self._socket.receive()
                if message["type"] != "websocket.receive":
                    return
                await self._handle(message.pop("text", None))  # or it would be kept until the next one
        finally:
            for job in list(self._jobs.values()):
                job.cancel()

    async def close_when_stopped(self) -> None:
        await self._host.stopped.wait()
        for relay in list(self._relays):
            await relay.wait()
        self._closed = True
        with suppress(WebSocketDisconnect):
            code = _INTERNAL_ERROR if self._host.health().status == "failed" else _GOING_AWAY
            await self._socket.close(code, "the server is stopping")

    async def _handle(self, text: str | None) -> None:
        frame: dict[str, Any] = {}
        try:
            if text is None:
                raise BadRequestError("frames must be JSON text, not binary")
            frame = await run_by_size(lambda: json_object(text.encode()), size=len(text))
            match frame.get("type"):
                case "generate":
                    await self._generate(_required_id(frame), frame, size=len(text))
                case "cancel":
                    # A cancel may cross its request's end on the wire, so an unknown id is no error.
                    job = self._jobs.get(_required_id(frame))
                    if job:
                        job.cancel()
                case "watch":
                    await self._watch(frame)
                case _:
                    raise BadRequestError("type must be generate, cancel or watch")
        except RequestError as error:
            log_refusal(error.code, str(error), **sender_of(self._socket.scope))
            request_id = _id_of(frame)
            if request_id in self._jobs:
                request_id = None  # with its id, the error would look like the end of the running request
            await self._send_event(request_id, Failed(error.code, str(error)))

    async def _generate(self, request_id: RequestId, frame: dict[str, Any], size: int) -> None:
        if request_id in self._jobs:
            raise BadRequestError(f"the id {request_id!r} belongs to a request that is running")
        limit = self._host.config.max_socket_requests
        if len(self._jobs) >= limit:
            raise OverloadedError(f"one socket carries at most {limit} requests at once")
        request = await run_by_size(partial(parse, Request, frame), size)
        self._jobs[request_id] = self._host.submit(request)
        self._jobs[request_id].sender = sender_of(self._socket.scope)
        finished = trio.Event()
        self._relays.add(finished)
        self._nursery.start_soon(self._relay, request_id, finished)

    async def _relay(self, request_id: RequestId, finished: trio.Event) -> None:
        async for event in self._jobs[request_id]:
            if isinstance(event, Done | Failed):
                del self._jobs[request_id]  # first, as the client may use the id again at once
            await self._send_event(request_id, event)
        self._relays.remove(finished)
        finished.set()

    async def _watch(self, frame: dict[str, Any]) -> None:
        """A later `watch` may change what the first asked for."""
        wants_events = frame.get("events", True)
        if not isinstance(wants_events, bool):
            raise BadRequestError("events must be true or false")
        if wants_events == self._wants_events:
            return
        self._wants_events = wants_events
        self._watching.cancel()
        self._watching = trio.CancelScope()
        if wants_events:
            await self._nursery.start(self._relay_timeline, self._watching)
        else:
            self._nursery.start_soon(self._relay_states, self._watching)

    async def _relay_states(self, scope: trio.CancelScope) -> None:
        with scope:
            while True:
                await self._send_entry(self._state())
                await trio.sleep(_STATE_EVERY_S)

    async def _relay_timeline(self, scope: trio.CancelScope, task_status: trio.TaskStatus[None]) -> None:
        with scope, self._host.timeline.watch() as entries:
            task_status.started()
            while True:
                # A state goes out after all older entries, or they would undo what it says.
                for due in [*_receive_all(entries), self._state()]:
                    await self._send_entry(due)
                until = trio.current_time() + _STATE_EVERY_S
                while entry := await _receive_before(entries, until):
                    await self._send_entry(entry)

    def _state(self) -> Entry:
        state = self._host.state()
        own_ids = {job.number: request_id for request_id, job in self._jobs.items()}
        for request in state["open_requests"]:
            if request["request"] in own_ids:
                request["own_id"] = own_ids[request["request"]]
        return self._host.timeline.entry("state", **state)

    async def _send_entry(self, entry: Entry) -> None:
        await self._send({"type": "timeline", **entry, **self._own_id(entry)})

    def _own_id(self, entry: Entry) -> dict[str, RequestId]:
        """Tells the client which of the timeline's numbered requests are its own, as each is queued."""
        if entry["event"] != "queued":
            return {}
        for request_id, job in self._jobs.items():
            if job.number == entry["request"]:
                return {"own_id": request_id}
        return {}

    async def _send_event(self, request_id: RequestId | None, event: Event) -> None:
        fields = {"type": event.type, "id": request_id, **vars(event)}
        await self._send({name: value for name, value in fields.items() if value is not None})

    async def _send(self, frame: dict[str, Any]) -> None:
        if self._closed:
            return
        with suppress(WebSocketDisconnect):
            await self._socket.send_text(orjson.dumps(frame).decode())


def _receive_all(entries: trio.MemoryReceiveChannel[Entry]) -> list[Entry]:
    return [entries.receive_nowait() for _ in range(entries.statistics().current_buffer_used)]


async def _receive_before(entries: trio.MemoryReceiveChannel[Entry], deadline: float) -> Entry | None:
    with trio.move_on_at(deadline):
        return await entries.receive()
    return None


def _id_of(frame: dict[str, Any]) -> RequestId | None:
    given = frame.get("id")
    if type(given) not in (str, int):  # not isinstance, which would let a bool pass
        return None
    if len(str(given)) > _MAX_ID_LENGTH:
        return None
    return given


def _required_id(frame: dict[str, Any]) -> RequestId:
    request_id = _id_of(frame)
    if request_id is None:
        raise BadRequestError(f"id must be a whole number or a text of up to {_MAX_ID_LENGTH} characters")
    return request_id


async def serve_socket(host: Host, socket: WebSocket) -> None:
    # A browser that offers subprotocols, to carry its key, hangs up unless one of them is accepted.
    offered = socket.scope.get("subprotocols", ())
    await socket.accept(subprotocol="bonsai" if "bonsai" in offered else None)
    async with trio.open_nursery() as nursery:
        session = Session(host, socket, nursery)
        nursery.start_soon(session.close_when_stopped)
        await session.read_frames()
        nursery.cancel_scope.cancel()
