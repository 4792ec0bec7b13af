"""The engine: intake, scheduler and device queue in one nursery, behind one door."""

import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import structlog
import trio

from bonsai.engine.device_queue import StepOrder, run_device_queue
from bonsai.engine.events import Failed
from bonsai.engine.intake import run_intake
from bonsai.engine.job import Job
from bonsai.engine.loading import Loaded
from bonsai.engine.request import Request
from bonsai.engine.scheduler import JobEnded, Message, Scheduler
from bonsai.engine.timeline import Timeline
from bonsai.errors import RequestError

_log = structlog.get_logger()
_INBOX = 16


class Engine:
    def __init__(self, loaded: Loaded, nursery: trio.Nursery) -> None:
        self.loaded = loaded
        self.timeline = Timeline()
        self.failure: str | None = None  # why nothing more can be served
        self.stopped = trio.Event()
        self._nursery = nursery
        self._numbers = itertools.count(1)
        self._live: dict[Job, trio.CancelScope] = {}  # each with its timer
        self._capacity = loaded.plan.slots + loaded.config.queue_limit
        self._intake, jobs = trio.open_memory_channel[Job](self._capacity)
        self._inbox, messages = trio.open_memory_channel[Message](_INBOX)
        orders, ordered = trio.open_memory_channel[StepOrder](1)
        self.scheduler = Scheduler(loaded, self.timeline, orders)
        nursery.start_soon(run_intake, loaded, jobs, self._inbox)
        nursery.start_soon(self._schedule, messages)
        nursery.start_soon(run_device_queue, loaded, ordered, self._inbox)

    def submit(self, request: Request) -> Job:
        """The caller must cancel the job if it stops listening."""
        if self.failure:
            raise RequestError("internal", self.failure)
        job = Job(next(self._numbers), request, self.loaded.config.outbox_limit, self._forget)
        try:
            if len(self._live) >= self._capacity:
                raise trio.WouldBlock
            self._intake.send_nowait(job)
        except trio.WouldBlock:
            raise RequestError("overloaded", "the queue is full; try again shortly") from None
        self._live[job] = trio.CancelScope()
        if request.timeout_ms:
            self._nursery.start_soon(self._expire, job, self._live[job])
        return job

    def stop(self, cause: str) -> None:
        self.failure = self.failure or cause
        for job in list(self._live):
            job.fail(Failed("internal", self.failure))
        self.stopped.set()

    async def _schedule(self, messages: trio.MemoryReceiveChannel[Message]) -> None:
        cause = await self.scheduler.run(messages)
        _log.error("device lost", cause=cause)
        self.stop(cause)

    async def _expire(self, job: Job, timer: trio.CancelScope) -> None:
        with timer:
            await trio.sleep_until(job.expires_ms / 1000)
            job.fail(
                Failed("timeout", f"the request did not finish in {job.request.timeout_ms:g} ms (timeout_ms)")
            )

    def _forget(self, job: Job) -> None:
        self._live.pop(job).cancel()
        with suppress(trio.WouldBlock):
            self._inbox.send_nowait(JobEnded())


@asynccontextmanager
async def open_engine(loaded: Loaded) -> AsyncIterator[Engine]:
    async with trio.open_nursery() as nursery:
        engine = Engine(loaded, nursery)
        try:
            yield engine
        finally:
            engine.stop("the server is stopping")
            nursery.cancel_scope.cancel()
