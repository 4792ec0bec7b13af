import os
import signal

import pytest
import trio
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import ConnectionClosed

from bonsai.server import websocket
from bonsai.server.static import FILES
from tests.server.support import HELLO, client_of, serving
from tools.servers import BONSAI, running_server

ENDLESS = {"prompt": "Go", "ignore_eos": True}


async def test_metrics_count_what_happened(scripted):
    for _ in range(2):
        reply = await scripted.http.post("/v1/chat/completions", json={"messages": HELLO, "temperature": 0})
    await scripted.http.post("/v1/completions", json={"prompt": [-1]})
    families = text_string_to_metric_families((await scripted.http.get("/metrics")).text)
    values = {
        (each.name, *each.labels.values()): each.value for family in families for each in family.samples
    }
    usage = reply.json()["usage"]
    assert all(name.startswith("bonsai_") for name, *_ in values)
    expected = {
        ("bonsai_requests_total", "stop"): 2,
        ("bonsai_requests_total", "bad_request"): 1,
        ("bonsai_first_token_seconds_count",): 2,
        ("bonsai_token_gap_seconds_count",): 2 * (usage["completion_tokens"] - 1),
        ("bonsai_completion_tokens_total",): 2 * usage["completion_tokens"],
        ("bonsai_cache_cached_tokens_total",): usage["prompt_tokens_details"]["cached_tokens"],
        ("bonsai_requests_waiting",): 0,
        ("bonsai_slots_used",): 0,
        ("bonsai_slots",): 4,
    }
    assert {key: values[key] for key in expected} == expected
    assert values["bonsai_piece_seconds_count",] and values["bonsai_cache_bytes", "checkpoints", "host"]


async def test_sharing_changes_the_next_budget_but_not_through_a_proxy(babbling):
    async def change(headers=None, **fields):
        return await babbling.http.patch("/sharing", json=fields, headers=headers)

    assert (await change({"x-forwarded-for": "192.0.2.1"}, share=9)).status_code == 403
    for name, value in (("share", -1), ("cap", 1), ("floor_ms", "many")):
        assert (await change(**{name: value})).json()["error"]["message"].startswith(name)
    assert (await change(floor_ms=5000)).json() == {"share": 0.5, "cap_ms": 0, "floor_ms": 5000}
    async with babbling.socket() as socket:
        await socket.send("watch")
        frames = await socket.generate(prompt=[1] * 60, max_tokens=1)
    events = {frame["event"]: frame for frame in frames if "event" in frame}
    assert events["piece"]["budget_ms"] == events["state"]["sharing"]["floor_ms"] == 5000
    assert events["queued"]["own_id"] == "a"


async def test_a_watch_without_events_gets_states_that_list_its_requests(babbling, monkeypatch):
    monkeypatch.setattr(websocket, "_STATE_EVERY_S", 0.002)
    async with babbling.socket() as socket:
        await socket.send("watch", events="no")
        assert (await socket.receive())["message"] == "events must be true or false"
        await socket.send("watch", events=False)
        await socket.send("generate", id="mine", prompt=[1] * 60, ignore_eos=True)
        frames = await socket.until("token")
        while not (frames[-1].get("open_requests") and frames[-1]["open_requests"][0]["tokens"]):
            frames += await socket.until("timeline")
        assert {frame["event"] for frame in frames if "event" in frame} == {"state"}
        [request] = frames[-1]["open_requests"]
        assert request.items() >= {"own_id": "mine", "phase": "decoding", "read": 60, "total": 60}.items()
        await socket.send("watch")
        while (await socket.until("timeline"))[-1]["event"] != "decode":
            pass


async def test_a_state_never_overtakes_the_entries_of_a_watcher_that_is_behind(babbling, monkeypatch):
    monkeypatch.setattr(websocket, "_STATE_EVERY_S", 0.002)
    async with babbling.socket() as socket:
        await socket.send("watch")
        await socket.receive()
        for number in range(200):
            babbling.host.timeline.record("drafts", tokens=number, accepted=0)
        frames = [await socket.receive()]
        while frames[-1].get("tokens") != 199:
            frames.append(await socket.receive())
    times = [frame["at_ms"] for frame in frames]
    assert times == sorted(times)


async def test_only_the_page_needs_no_key(loaded_with):
    async with serving(loaded_with(api_key="sesame")) as client:
        for path in FILES:
            response = await client.http.get(path)
            assert response.status_code == 200
            assert "default-src 'self'" in response.headers["content-security-policy"]
        for path in ("/metrics", "/static/%2e%2e/app.py"):
            assert (await client.http.get(path)).status_code == 401


async def test_a_drain_lets_requests_finish_and_takes_no_more(babbling):
    host = babbling.host
    async with babbling.socket() as socket, babbling.socket() as idle, trio.open_nursery() as nursery:
        await socket.send("generate", id=1, max_tokens=200, **ENDLESS)
        await socket.until("token")
        nursery.start_soon(host.drain, 100_000)
        while not host.failure:
            await trio.sleep(0)
        assert (await babbling.http.get("/health")).json()["status"] == "stopping"
        assert (await babbling.http.post("/v1/completions", json=ENDLESS)).status_code == 503
        assert (await socket.until("done", "error"))[-1]["usage"]["completion_tokens"] == 200
        for each in (socket, idle):
            with pytest.raises(ConnectionClosed) as closed:
                await each.receive()
            assert closed.value.rcvd.code == 1001


async def test_sigterm_ends_what_outlasts_the_grace_time_and_exits_with_0(standin):
    command = [*BONSAI, "serve", "--model", standin()]
    with running_server(command, os.environ | {"BONSAI_DRAIN_MS": "50", "BONSAI_CHUNK": "16"}) as server:
        async with client_of(server.url) as client, client.socket() as socket:
            await socket.send("generate", id=1, **ENDLESS)
            await socket.until("token")
            server.process.send_signal(signal.SIGTERM)
            assert (await socket.until("done", "error"))[-1]["code"] == "stopping"
            with pytest.raises(ConnectionClosed) as closed:
                await socket.receive()
        assert (closed.value.rcvd.code, server.process.wait(20)) == (1001, 0)
