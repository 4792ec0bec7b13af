"""One connection on hypercorn's protocols, mended where they would hang, leak or raise."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import trio
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData, Updated
from hypercorn.trio.task_group import TaskGroup
from hypercorn.trio.tcp_server import TCPServer
from starlette.types import Message

_CLOSE_AS_TOO_BIG = b"\x88\x02\x03\xf1"  # a WebSocket close frame with the code 1009
_CLOSED_ABNORMALLY = 1006


class Connection(TCPServer):
    _read_to_end = False

    async def _read_data(self) -> None:
        self._task_group.spawn_app = partial(_spawn_app, self._task_group)  # type: ignore[method-assign]
        await super()._read_data()
        # The keep-alive timer would hold the socket of a client that has left.
        self._read_to_end = True
        await self.idle_task.stop()

    async def protocol_send(self, event: Event) -> None:
        if isinstance(event, Updated) and self._read_to_end:
            return
        try:
            await super().protocol_send(event)
        except trio.BusyResourceError:
            # The reply to a WebSocket close raced with the end of the stream: it is over anyway.
            await self.protocol.handle(Closed())
        if isinstance(event, RawData) and event.data == _CLOSE_AS_TOO_BIG:
            # hypercorn would go on storing the message. Dropping it instead lets the client read the code.
            await self.protocol.handle(Closed())
            with suppress(trio.BrokenResourceError, trio.BusyResourceError, trio.ClosedResourceError):
                await self.stream.send_eof()


async def _spawn_app(
    tasks: TaskGroup, app: Any, config: Config, scope: Any, send: Any
) -> Callable[[Any], Awaitable[None]]:
    """Telling of a disconnect never waits here. The app's own sends may do it, while its queue is full."""
    sender, receiver = trio.open_memory_channel[Message](config.max_app_queue_size)
    disconnect = f"{scope['type']}.disconnect"

    async def put(message: Message) -> None:
        if message["type"] == disconnect:
            sender.close()
        else:
            with suppress(trio.ClosedResourceError):
                await sender.send(message)

    async def receive() -> Message:
        with suppress(trio.EndOfChannel):
            return await receiver.receive()
        return {"type": disconnect, "code": _CLOSED_ABNORMALLY}

    await TaskGroup.spawn_app(tasks, lambda scope, _, *rest: app(scope, receive, *rest), config, scope, send)
    return put
