"""The device actor: runs one step at a time in a thread, under a watchdog."""

from dataclasses import dataclass

import numpy as np
import structlog
import trio

from bonsai.device.step import Span
from bonsai.device.transfer import Transfer
from bonsai.engine.job import now_ms
from bonsai.engine.loading import Loaded
from bonsai.engine.sampling import Draw, Sampled, sample

_log = structlog.get_logger()


@dataclass(frozen=True)
class StepOrder:
    transfers: list[Transfer]  # done first
    spans: list[Span]
    draws: list[Draw]  # one for each output


@dataclass(frozen=True)
class StepDone:
    sampled: list[Sampled | None]
    elapsed_ms: float


@dataclass(frozen=True)
class DeviceLost:
    cause: str


def _run(loaded: Loaded, order: StepOrder) -> list[Sampled | None]:
    for transfer in order.transfers:
        if transfer.saving:
            try:
                transfer.data = np.empty(transfer.size, np.uint8)
            except MemoryError:
                _log.warning("not cached: out of host memory", bytes=transfer.size)
                continue
        loaded.copy(transfer)
    logits = loaded.step(order.spans) if order.spans else ()
    return [sample(row, draw) for row, draw in zip(logits, order.draws, strict=True)]


async def run_step_in_thread(loaded: Loaded, order: StepOrder) -> list[Sampled | None]:
    return await trio.to_thread.run_sync(_run, loaded, order, abandon_on_cancel=True)


async def run_device_queue(
    loaded: Loaded,
    orders: trio.MemoryReceiveChannel[StepOrder],
    results: trio.abc.SendChannel[StepDone | DeviceLost],
) -> None:
    limit_ms = loaded.config.stall_timeout_ms
    async for order in orders:
        start_ms = now_ms()
        try:
            with trio.fail_after(limit_ms / 1000):
                sampled = await run_step_in_thread(loaded, order)
        except trio.TooSlowError:
            await results.send(DeviceLost(f"the device gave no answer in {limit_ms:g} ms (stall_timeout_ms)"))
        except Exception as error:
            _log.exception("step failed")
            await results.send(DeviceLost(f"the device failed: {error}"))
        else:
            await results.send(StepDone(sampled, now_ms() - start_ms))
