"""Each rule of docs/scheduling.md, on the virtual clock."""

import itertools

import numpy as np
import pytest
import trio
from structlog.testing import capture_logs

from bonsai.batch import Prompt
from bonsai.cache.chain import Chain
from bonsai.engine.events import Failed, Progress, Queued, Yielded
from bonsai.engine.request import Request
from bonsai.errors import RequestError
from bonsai.schedule.sequence import Sequence
from tests.engine.virtual import reply_to


async def start_stream(world, **fields):
    stream = world.ask(4, max_tokens=8000, **fields)
    await trio.sleep(0.05)
    return stream


def busy_ms(world, event, start_ms, end_ms):
    return sum(entry["ms"] for entry in world.entries(event) if start_ms < entry["at_ms"] <= end_ms)


@pytest.mark.parametrize(
    ("settings", "share"),
    [
        ({}, 0.5),
        ({"share": 2}, 2),
        ({"share": 0}, 0),
        ({"cap_ms": 20}, 0.2),
        ({"cap_ms": 20, "floor_ms": 80}, 0.8),
        ({"step_ms": 900, "share": 0.25}, 0.25),  # one decoded token overshoots three budgets
    ],
)
async def test_decoding_gets_its_share_of_a_read(settings, share, world_with, autojump_clock):
    async with world_with(**settings) as world:
        await start_stream(world)
        long = world.ask(8000)
        await long.done.wait()
        pieces = [entry["at_ms"] for entry in world.entries("piece") if entry["request"] == long.job.number]
        during = pieces[0], pieces[-1]
        assert busy_ms(world, "decode", *during) / busy_ms(world, "read", *during) == pytest.approx(
            share, abs=0.03
        )


@pytest.mark.parametrize(
    ("settings", "stall_ms"),
    [
        ({}, 101),
        ({"concurrent_read": False}, 111),
        ({"concurrent_read": False, "piece_tokens": 300}, 311),
        ({"concurrent_read": False, "piece_tokens": 0}, 1011),
        ({"piece_tokens": 0}, 101),
    ],
)
async def test_the_longest_stall_beside_a_read(settings, stall_ms, world_with, autojump_clock):
    async with world_with(**settings) as world:
        stream = await start_stream(world)
        await world.ask(900).done.wait()
        await trio.sleep(0.1)
        assert np.diff(stream.token_times).max() == pytest.approx(stall_ms)


@pytest.mark.parametrize(
    ("lead_in", "pause_s", "waits"), [(True, 0.2, True), (True, 1.2, False), (False, 0.2, False)]
)
async def test_a_read_close_behind_another_leads_in(lead_in, pause_s, waits, world_with, autojump_clock):
    async with world_with(lead_in=lead_in) as world:
        await start_stream(world)
        await world.ask(90).done.wait()
        await trio.sleep(pause_s)
        await (second := world.ask(90)).done.wait()
        assert (second.wait_ms > 150) == waits


@pytest.mark.parametrize("slots", [1, 2])
async def test_a_short_request_overtakes_with_every_slot_taken_and_nothing_is_read_twice(
    slots, world_with, autojump_clock
):
    async with world_with(slots=slots) as world:
        first, second = world.ask(3000), world.ask(3000)
        await trio.sleep(0.25)
        short = world.ask(16)
        await world.settle()
        assert short.wait_ms < 130 and first.wait_ms < second.wait_ms
        assert first.of(Yielded) == [Yielded(0, 270, 3000, "shorter")]
        assert world.device.rows == 6016 and second.of(Queued)[-1] == Queued(1)
        assert first.of(Progress)[-1] == Progress(0, 3000, 3000)


async def test_a_request_more_than_half_as_long_waits_its_turn(world_with, autojump_clock):
    async with world_with() as world:
        first, second = world.ask(1000), world.ask(501)
        await world.settle()
        assert first.wait_ms < second.wait_ms and not first.of(Yielded)


@pytest.mark.parametrize("short_tokens", [16, 400])
async def test_a_long_read_keeps_a_third_of_the_reading_time(short_tokens, world_with, autojump_clock):
    async def endless_short_requests():
        while True:
            await world.ask(short_tokens).done.wait()

    async with world_with() as world:
        long = world.ask(8000)
        for _ in range(6):
            world.nursery.start_soon(endless_short_requests)
        while not long.done.is_set():
            await trio.sleep(1)
            reads = world.entries("read")
            own = sum(entry["ms"] for entry in reads if entry["request"] == long.job.number)
            assert own >= sum(entry["ms"] for entry in reads) / 3
        assert len(long.of(Yielded)) > 10


async def test_offline_requests_use_only_idle_time(world_with, autojump_clock):
    async with world_with(slots=1) as world:
        offline = world.ask(10, max_tokens=100, offline=True)
        await trio.sleep(0.1)
        online = world.ask(900, max_tokens=20)
        await world.settle()
        busy = online.job.started_ms, online.token_times[-1]
        assert busy[0] - online.job.arrived_ms <= 11 and offline.of(Yielded)[0].reason == "online"
        assert not [at for at in offline.token_times if busy[0] < at < busy[1]]
        assert offline.text == reply_to(offline.prompt, 100) and world.device.rows == 109 + 919


async def test_deadlines_order_the_queue(world_with, autojump_clock):
    async with world_with(slots=1) as world:
        world.ask(4, max_tokens=50)
        await trio.sleep(0.05)
        plain, late, soon = world.ask(50), world.ask(50, slo_ms=9000), world.ask(50, slo_ms=1000)
        await world.settle()
        assert soon.wait_ms < late.wait_ms < plain.wait_ms


async def test_a_timeout_ends_a_request_queued_reading_or_decoding(world_with, autojump_clock):
    async with world_with() as world:
        clients = [
            await start_stream(world, timeout_ms=500),
            *(world.ask(5000, timeout_ms=400) for _ in range(2)),
        ]
        await world.settle()
        for client in clients:
            at_ms, last = client.events[-1]
            assert last.code == "timeout" and at_ms == pytest.approx(client.job.expires_ms)
        world.assert_nothing_is_held()


async def test_a_full_queue_answers_overloaded_until_it_has_room(world_with, autojump_clock):
    async with world_with(slots=1, queue_limit=2) as world:
        for _ in range(3):
            world.ask(100)
        with pytest.raises(RequestError) as refusal:
            world.ask(100)
        await world.settle()
        await (later := world.ask(100)).done.wait()
        assert refusal.value.code == "overloaded" and later.job.outcome == "length"


async def test_when_pages_run_out_the_youngest_gives_way_and_says_the_same(world_with, autojump_clock):
    async with world_with(pages=8) as world:
        older, younger = world.ask(40, max_tokens=150), world.ask(40, max_tokens=150)
        await world.settle()
        assert not older.of(Yielded) and [event.reason for event in younger.of(Yielded)] == ["memory"]
        assert all(client.text == reply_to(client.prompt, 150) for client in (older, younger))


async def test_a_cancel_stops_the_work_within_a_step_in_every_state(world_with, autojump_clock):
    async with world_with(piece_tokens=180) as world:
        await start_stream(world)
        parked, queued = world.ask(8000), world.ask(8000)
        await trio.sleep(0.5)
        reading = world.ask(2000)
        await trio.sleep(0.5)
        assert parked.of(Yielded) and reading.of(Progress) and not queued.of(Progress)
        state = world.host.state()
        phases = [request["phase"] for request in state["open_requests"]]
        assert phases == ["decoding", "parked", "waiting", "reading"]
        assert (state["running"], state["waiting"], state["parked"]) == (3, 1, 1)
        rows = world.device.rows
        reading.job.cancel()
        state = world.host.state()  # before the scheduler has freed its slot
        assert (state["running"], state["waiting"]) == (2, 1)
        for client in world.clients:
            client.job.cancel()
        await world.settle()
        assert world.device.rows == rows and {client.job.outcome for client in world.clients} == {"cancelled"}
        world.assert_nothing_is_held()


async def test_a_client_that_never_reads_is_cut_off_and_slows_no_one(world_with, autojump_clock):
    async with world_with(outbox_limit=20) as world:
        deaf = world.host.submit(Request(prompt=[1], temperature=0))
        await (other := world.ask(1, max_tokens=100)).done.wait()
        assert deaf.outcome == "slow_client" and np.diff(other.token_times).max() == pytest.approx(12)


async def _raise():
    raise RuntimeError("out of resources")


@pytest.mark.parametrize(
    ("fault", "cause"), [(_raise, "out of resources"), (trio.sleep_forever, "no answer")]
)
async def test_a_lost_device_ends_every_request(fault, cause, world_with, autojump_clock):
    async with world_with(stall_timeout_ms=500) as world:
        await start_stream(world)
        world.ask(8000), world.ask(8000)
        await trio.sleep(2)  # a read in pieces outlasts the watchdog's limit, and is no stall
        assert not world.host.failure
        world.device.fault = fault
        await world.settle()
        assert all(cause in client.of(Failed)[0].message for client in world.clients)
        with pytest.raises(RequestError, match=cause):
            world.ask(1)


async def test_each_piece_is_logged(world_with, autojump_clock):
    with capture_logs() as logs:
        async with world_with() as world:
            await start_stream(world)
            await world.ask(180).done.wait()
    *_, piece = (entry for entry in logs if entry["event"] == "piece read")
    expected = {"tokens": 90, "ms": 101, "budget_ms": 50.5, "decoded_before": 5, "decoded_beside": 1}
    assert {name: piece[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("chunks", "read_ms", "short_wait_ms"), [(0, 2450, 2500), (8, 2700, 500), (1, 4800, 150)]
)
async def test_a_read_flows_through_two_stages_and_each_piece_costs_a_fill(
    chunks, read_ms, short_wait_ms, world_with, autojump_clock
):
    async with world_with(stages=2, chunks_per_piece=chunks) as world:
        await (alone := world.ask(48 * 90)).done.wait()
        world.ask(48 * 90)
        await trio.sleep(0.01)
        await (short := world.ask(16)).done.wait()
        assert alone.wait_ms == pytest.approx(read_ms) and short_wait_ms / 2 < short.wait_ms < short_wait_ms


async def test_slots_decode_in_groups_so_that_stages_overlap(world_with, autojump_clock):
    async with world_with(stages=2, step_ms=0, row_ms=10) as world:
        streams = [world.ask(1, max_tokens=50) for _ in range(4)]
        await world.settle()
        assert all(np.median(np.diff(stream.token_times)) == pytest.approx(20) for stream in streams)


async def test_short_requests_pass_one_that_lacks_pages_but_cannot_starve_it(world_with, autojump_clock):
    async def endless_short_requests():
        while True:
            await world.ask(16, max_tokens=40).done.wait()

    async with world_with(pages=100) as world:
        older = world.ask(1600, max_tokens=600)
        await trio.sleep(3)
        large = world.ask(3190)
        await trio.sleep(0.1)
        await (short := world.ask(16)).done.wait()
        for _ in range(2):
            world.nursery.start_soon(endless_short_requests)
            await trio.sleep(0.2)
        with trio.fail_after(60):
            await large.done.wait()
        assert short.wait_ms < 50 and older.done.is_set()


async def test_offline_requests_leave_room_in_the_queue(world_with, autojump_clock):
    async with world_with(slots=1, queue_limit=4) as world:
        with pytest.raises(RequestError, match="queue is full"):
            for _ in range(5):
                world.ask(100, offline=True)
        await (online := world.ask(100)).done.wait()
        assert online.job.outcome == "length"


async def test_a_paused_beam_does_not_hold_up_the_read_that_it_waits_for(world_with, autojump_clock):
    async with world_with(piece_tokens=90) as world:
        planner = world.engine.scheduler.planner  # idle, so the test can drive it
        quick, slow = (
            Sequence(
                chain=Chain(b"", "", Prompt.of_text([fork] * length)), number=1, deadline_ms=0, fork=fork
            )
            for fork, length in enumerate((4, 900))
        )
        planner.add(slow)
        for count in itertools.count():
            if not (step := planner.next_step(100 * count)):
                break
            planner.issue_step(step)
            planner.finish_step(step, 100, 100 * (count + 1))
            if not count:
                planner.add(quick)
            elif step.prefill is quick:
                planner.pause(quick)
        assert quick.paused and not slow.remaining
