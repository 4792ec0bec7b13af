import json

import pytest
import trio
from websockets import ConnectionClosedError

from tests.server.support import HELLO, serving, text_of

ENDLESS = {"prompt": "x", "ignore_eos": True}


async def test_a_chat_streams_reasoning_then_whole_characters(scripted):
    async with scripted.socket() as socket:
        frames = await socket.generate(messages=HELLO, temperature=0)
    tokens = [(frame["channel"], frame["text"]) for frame in frames if frame["type"] == "token"]
    assert tokens == [("reasoning", "Hm")] + [
        ("content", text) for text in ("One ", "🌳", " grows", " here.")
    ]
    assert {frame["id"] for frame in frames} == {"a"}
    assert frames[-1]["finish_reason"] == "stop" and frames[-1]["usage"]["completion_tokens"] == 9
    assert frames[-1]["timings"]["first_token_ms"] > 0


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({"stop": "ws he"}, "One 🌳 gro", "stop"),
        ({"stop": ["Hm", "here.!"]}, "One 🌳 grows here.", "stop"),
        ({"max_tokens": 4}, "One ", "length"),
        ({"max_tokens": 5}, "One \ufffd", "length"),
    ],
)
async def test_what_ends_a_reply(fields, text, reason, scripted):
    async with scripted.socket() as socket:
        frames = await socket.generate(messages=HELLO, temperature=0, **fields)
    assert (text_of(frames), frames[-1]["finish_reason"]) == (text, reason)


async def test_a_reply_may_run_to_the_end_of_the_context(babbling):
    async with babbling.socket() as socket:
        done = (await socket.generate(prompt=[5] * 2040, ignore_eos=True))[-1]
    assert (done["finish_reason"], done["usage"]["total_tokens"]) == ("length", 2048)


async def test_many_requests_share_a_socket_and_each_ends_once(babbling):
    fields = {"max_tokens": 12, "ignore_eos": True}
    async with babbling.socket() as socket:
        alone = [text_of(await socket.generate(prompt=f"n{n}", seed=n, **fields)) for n in range(10)]
        for n in range(10):
            await socket.send("generate", id=n, prompt=f"n{n}", seed=n, **fields)
        frames = [frame for _ in range(10) for frame in await socket.until("done")]
    assert sorted(frame["id"] for frame in frames if frame["type"] == "done") == list(range(10))
    assert [text_of(frame for frame in frames if frame["id"] == n) for n in range(10)] == alone


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        ("{", "not valid JSON"),
        ("[]", "object"),
        (b"{}", "binary"),
        ({"type": "sing"}, "type must be"),
        ({"id": None, "prompt": "x"}, "id must be"),
        ({}, "either messages or a prompt"),
        ({"prompt": ""}, "empty"),
        ({"prompt": [397]}, "between 0 and 396"),
        ({"prompt": [1, "x"]}, "prompt: must be"),
        ({"prompt": "x", "temperature": -1}, "temperature"),
        ({"prompt": "x", "max_tokens": "9"}, "max_tokens"),
        ({"prompt": [1] * 3000}, "3000 tokens, and the context of 2048"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "messages.0.role"),
    ],
)
async def test_a_bad_frame_gets_an_error_and_the_socket_lives_on(frame, cause, scripted):
    if isinstance(frame, dict):
        frame = json.dumps({"type": "generate", "id": "a"} | frame)
    async with scripted.socket() as socket:
        await socket.connection.send(frame)
        error = await socket.receive()
        assert error["type"] == "error" and cause in error["message"]
        assert (await socket.generate(messages=HELLO, max_tokens=1))[-1]["type"] == "done"


async def test_cancel_ends_a_request_which_a_reused_id_does_not(babbling):
    async with babbling.socket() as socket:
        await socket.send("generate", id="a", **ENDLESS)
        await socket.until("token")
        error = (await socket.generate(**ENDLESS))[-1]
        assert error["type"] == "error" and "id" not in error
        await socket.send("cancel", id="a")
        assert (await socket.until("done"))[-1]["finish_reason"] == "cancelled"


async def test_the_server_outlives_many_closes_at_once(babbling):
    async def come_and_go():
        for _ in range(10):
            async with babbling.socket() as socket:
                await socket.send("generate", id="a", **ENDLESS)
                await socket.receive()

    async with trio.open_nursery() as nursery:
        for _ in range(10):
            nursery.start_soon(come_and_go)
    async with babbling.socket() as socket:
        assert (await socket.generate(prompt="x", max_tokens=1))[-1]["type"] == "done"


async def test_a_frame_past_the_limit_ends_the_socket_and_its_requests(loaded_with):
    async with serving(loaded_with(max_request_size=100)) as client:
        async with client.socket() as socket:
            await socket.send("generate", id="a", **ENDLESS)
            await socket.until("token")
            with pytest.raises(ConnectionClosedError, match="1009"):
                await socket.connection.send("x" * 3_000_000)
                await socket.until("done")
        await client.app.wait_until_quiet()


async def test_a_client_that_leaves_amid_its_refusals_is_let_go(babbling):
    async with babbling.socket() as socket:
        await socket.connection.stream.send_all(b"\x81\x82\0\0\0\0{}" * 5000)  # frames with a mask of zeros
        await socket.receive()
        socket.connection.stream.socket.close()
    await babbling.app.wait_until_quiet()
