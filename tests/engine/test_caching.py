"""The cache under pressure, on the virtual clock."""

import pytest
import trio

from bonsai.cache.disk import OVERHEAD_BYTES, Folder
from tests.engine.virtual import PAGE_BYTES, STATE_BYTES, reply_to

PLENTY = 10**7
TEXT = [position * position % 251 for position in range(2000)]


@pytest.fixture
def restart(world_with, tmp_path):
    def restart(blocks=PLENTY, **cache):
        folder = Folder(tmp_path)
        setup = {"device_budget": PLENTY, "host_budgets": (0, PLENTY), "disk_budgets": (blocks, PLENTY)}
        return world_with(cache=setup | {"folder": folder, "on_disk": folder.scan()} | cache)

    return restart


async def cached(world, prompt, **fields):
    await (client := world.ask(prompt, **fields)).done.wait()
    await world.engine.settle_cache()
    return client.job.cached_tokens


async def test_a_prefix_longer_than_the_disk_budget_keeps_its_head(restart, autojump_clock):
    async with restart(blocks=20 * (PAGE_BYTES + OVERHEAD_BYTES)) as world:
        for length in (300, 1800, 1900):
            await cached(world, TEXT[:length])
        assert world.engine.scheduler.pool.report()["disk"]["blocks"]["stores"] == 20
    async with restart() as world:
        assert await cached(world, TEXT[:300]) == 299


async def test_requests_that_arrive_together_behind_a_disk_hit_read_their_text_once(restart, autojump_clock):
    async with restart() as world:
        await cached(world, TEXT[:200])
    async with restart() as world:
        for number in range(4):
            world.ask(TEXT[:1700] + [300 + number] * 20)
        await world.settle()
        assert world.device.rows == 1500 + 4 * 20


async def test_a_reply_reaches_the_disk_with_the_other_tiers_off(restart, autojump_clock):
    async with restart(device_budget=0, host_budgets=(0, 0)) as world:
        await cached(world, TEXT[:100], max_tokens=200)
        assert await cached(world, [*TEXT[:100], *reply_to(TEXT[:100], 200).encode(), 1]) == 299


async def test_a_server_with_a_tier_off_leaves_its_entries_alone(restart, autojump_clock):
    for blocks, expected in ((PLENTY, 0), (0, 0), (PLENTY, 299)):
        async with restart(blocks) as world:
            assert await cached(world, TEXT[:300]) == expected


async def test_long_reads_that_take_turns_make_few_checkpoints(world_with, autojump_clock):
    async with world_with(chunk=16, cache={"device_budget": PLENTY, "host_budgets": (0, PLENTY)}) as world:
        world.ask(6000), world.ask(2500)
        await world.settle()
        assert len(world.entries("yielded")) > 50
        assert world.engine.scheduler.pool.report()["host"]["checkpoints"]["stores"] < 16


async def test_cancelling_a_parked_read_keeps_what_it_read(world_with, autojump_clock):
    cache = {"device_budget": PLENTY, "host_budgets": (0, 2 * (PAGE_BYTES + STATE_BYTES))}
    async with world_with(cache=cache) as world:
        parked = world.ask(TEXT, offline=True)
        await trio.sleep(0.45)
        for client in [world.ask(400) for _ in range(10)]:
            await client.done.wait()
        parked.job.cancel()
        assert await cached(world, TEXT) >= 450
