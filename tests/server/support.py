import json
from contextlib import asynccontextmanager

import httpx
import trio
from websockets.trio.client import connect

from bonsai.engine.engine import open_engine
from bonsai.server.app import App
from bonsai.server.hosting import host, listen, url_of

HELLO = [{"role": "user", "content": "Hello"}]


class Socket:
    def __init__(self, connection):
        self.connection = connection

    async def send(self, type, **fields):
        await self.connection.send(json.dumps({"type": type, **fields}))

    async def receive(self):
        return json.loads(await self.connection.recv())

    async def until(self, *types):
        frames = [await self.receive()]
        while frames[-1]["type"] not in types:
            frames.append(await self.receive())
        return frames

    async def generate(self, **fields):
        await self.send("generate", **{"id": "a"} | fields)
        return await self.until("done", "error")


class Client:
    def __init__(self, url, http, engine=None):
        self.url, self.http, self.engine = url, http, engine

    @asynccontextmanager
    async def socket(self):
        url = self.url.replace("http", "ws", 1) + "/ws"
        async with connect(url, proxy=None, compression=None, max_queue=None) as connection:
            yield Socket(connection)

    async def events(self, path, **fields):
        """The data of each server-sent event."""
        response = await self.http.post(path, json=fields | {"stream": True})
        assert response.headers["content-type"] == "text/event-stream", response.text
        lines = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
        return [line if line == "[DONE]" else json.loads(line) for line in lines]


@asynccontextmanager
async def client_of(url, engine=None):
    with trio.fail_after(120):
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=None) as http:
            yield Client(url, http, engine)


@asynccontextmanager
async def serving(loaded):
    """The real server in this process, on a free port."""
    app, listener = App(), listen(loaded.config.model_copy(update={"port": 0}))
    async with open_engine(loaded) as engine, trio.open_nursery() as nursery:
        app.open(engine)
        nursery.start_soon(host, app, listener, loaded.config)
        async with client_of(url_of(listener), engine) as client:
            client.app = app
            yield client
        nursery.cancel_scope.cancel()


def text_of(frames, channel="content"):
    return "".join(frame["text"] for frame in frames if frame.get("channel") == channel)
