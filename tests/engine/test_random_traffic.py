import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from bonsai.engine.events import Done, Failed
from tests.engine.virtual import reply_to, run_virtually, virtual_world

SETTINGS = st.fixed_dictionaries(
    {
        "slots": st.integers(1, 4),
        "parking": st.integers(0, 2),
        "pages": st.sampled_from([12, 20, 200]),
        "chunk": st.sampled_from([7, 32, 90]),
        "piece_tokens": st.sampled_from([None, 0, 100]),
        "share": st.sampled_from([0, 0.5, 3]),
        "concurrent_read": st.booleans(),
        "lead_in": st.booleans(),
    }
)
FIELDS = st.fixed_dictionaries(
    {"max_tokens": st.integers(1, 70)},
    optional={"offline": st.booleans(), "slo_ms": st.integers(0, 900), "timeout_ms": st.integers(1, 5000)},
)
# A pause, a prompt's length, the other fields and when to cancel.
ARRIVALS = st.lists(
    st.tuples(st.integers(0, 200), st.integers(1, 300), FIELDS, st.none() | st.integers(0, 900)),
    min_size=3,
    max_size=12,
)


@settings(max_examples=120)
@given(config=SETTINGS, arrivals=ARRIVALS, fault_ms=st.sampled_from([None, None, None, 100, 1000]))
def test_each_request_ends_once_with_its_own_text_and_nothing_leaks(config, arrivals, fault_ms, loaded_with):
    async def later(delay_ms, action):
        await trio.sleep(delay_ms / 1000)
        action()

    async def main():
        async with virtual_world(loaded, **config) as world:
            if fault_ms:
                world.nursery.start_soon(
                    later, fault_ms, lambda: setattr(world.device, "fault", trio.sleep_forever)
                )
            for pause_ms, length, fields, cancel_ms in arrivals:
                await trio.sleep(pause_ms / 1000)
                client = world.ask(length, **fields)
                if cancel_ms is not None:
                    world.nursery.start_soon(later, cancel_ms, client.job.cancel)
            await world.settle()
            for client, (_, _, fields, cancel_ms) in zip(world.clients, arrivals, strict=True):
                assert client.of(Done) + client.of(Failed) == [client.events[-1][1]]
                allowed = {"length": True, "cancelled": cancel_ms is not None, "internal": fault_ms}
                assert (allowed | {"timeout": "timeout_ms" in fields})[client.job.outcome]
                length = fields["max_tokens"] if client.job.outcome == "length" else len(client.text)
                assert client.text == reply_to(client.prompt, length)
            assert "no answer" in (world.engine.failure or "no answer")
            if not fault_ms:
                world.assert_nothing_is_held()

    loaded = loaded_with()
    run_virtually(main)
