"""The scheduler actor: a shell around the planner that turns its decisions into steps and events."""

import copy
from dataclasses import dataclass

import structlog
import trio

from bonsai.cache.pool import Pool
from bonsai.cache.tiers import DiskJob
from bonsai.device.step import Span
from bonsai.engine.device_queue import DeviceLost, StepDone, StepOrder
from bonsai.engine.disk_queue import DiskDone
from bonsai.engine.events import Progress, Queued, Yielded
from bonsai.engine.generation import Generation
from bonsai.engine.job import now_ms
from bonsai.engine.loading import Loaded
from bonsai.engine.timeline import Timeline
from bonsai.schedule.planner import Piece, Planner, Step
from bonsai.schedule.sequence import Sequence

_log = structlog.get_logger()


@dataclass(frozen=True)
class JobEnded:
    """Only wakes the scheduler, which then looks at every job; so a full inbox may drop it."""


@dataclass(frozen=True)
class Settle:
    """`done` is set once the cache has nothing left to copy, write or delete."""

    done: trio.Event
    clear_first: bool = False


Message = Generation | JobEnded | StepDone | DeviceLost | DiskDone | Settle


class Scheduler:
    def __init__(
        self,
        loaded: Loaded,
        timeline: Timeline,
        orders: trio.MemorySendChannel[StepOrder],
        disk_jobs: trio.MemorySendChannel[list[DiskJob]],
    ) -> None:
        plan = loaded.plan
        self.pool = Pool(plan.states, plan.pages, loaded.cache)
        self._planner = Planner(loaded.config, plan.slots, self.pool, copy.copy(loaded.speed))
        self._timeline, self._orders, self._disk_jobs = timeline, orders, disk_jobs
        self._generations: dict[Sequence, Generation] = {}
        self._order: StepOrder | None = None  # on the device
        self._step: Step | None = None  # what that order computes, unless it only copies
        self._drawing: list[Generation] = []  # those that it makes a token for
        self._settling: list[trio.Event] = []

    async def run(self, inbox: trio.MemoryReceiveChannel[Message]) -> str:
        """Returns only if the device is lost, with the cause."""
        tiers = self.pool.tiers
        while True:
            match message := await inbox.receive():
                case DeviceLost():
                    return message.cause
                case Generation():
                    self._admit(message)
                case StepDone():
                    self._finish_order(message)
                case DiskDone():
                    for job in message.jobs:
                        tiers.finish_job(job)
                case Settle():
                    self._settling.append(message.done)
                    if message.clear_first:
                        self._drop_ended()
                        self.pool.clear()
            self._drop_ended()
            if not self._order:
                self._start_order()
            if jobs := tiers.take_jobs():
                self._disk_jobs.send_nowait(jobs)
            self._tell_positions()
            if tiers.idle and not any(each.job.ended for each in self._generations.values()):
                while self._settling:
                    self._settling.pop().set()

    def _admit(self, generation: Generation) -> None:
        sequence = generation.sequence
        self._generations[sequence] = generation
        self._planner.add(sequence)
        self._timeline.record("queued", request=sequence.number, total=len(sequence.tokens))
        self._tell_positions()

    def _drop_ended(self) -> None:
        stepping = dict(self._step.parts) if self._step else {}
        for sequence, generation in list(self._generations.items()):
            if generation.job.ended and sequence not in stepping:
                del self._generations[sequence]
                self._planner.remove(sequence)
                self._timeline.record("ended", request=sequence.number, outcome=generation.job.outcome)

    def _tell_positions(self) -> None:
        for position, sequence in enumerate(self._planner.waiting, 1):
            generation = self._generations[sequence]
            if generation.queue_position != position:
                generation.queue_position = position
                generation.job.tell(Queued(position))

    def _start_order(self) -> None:
        self._step = self._planner.next_step(now_ms())
        self._report()
        spans, self._drawing = [], []
        for sequence, count in self._step.parts if self._step else ():
            generation, start = self._generations[sequence], sequence.computed
            generation.begin()
            if draws := count == sequence.remaining:
                self._drawing.append(generation)
            assert sequence.slot is not None
            tokens = sequence.tokens[start : start + count]
            spans.append(Span(tokens, start, sequence.slot, sequence.pages, int(draws)))
        transfers = self.pool.tiers.take_transfers()
        if spans or transfers:
            self._order = StepOrder(transfers, spans, [each.next_draw() for each in self._drawing])
            self._orders.send_nowait(self._order)

    def _finish_order(self, result: StepDone) -> None:
        order, step, self._order, self._step = self._order, self._step, None, None
        assert order
        for transfer in order.transfers:
            self.pool.tiers.finish_transfer(transfer)
        if not step:
            return
        self._planner.finish_step(step, result.elapsed_ms, now_ms())
        decoders = [sequence.number for sequence in step.decoders]
        elapsed_ms = round(result.elapsed_ms, 1)
        if reader := step.reader:
            progress = Progress(reader.cached, reader.computed, len(reader.tokens))
            self._generations[reader].job.tell(progress)
            self._timeline.record(
                "read", request=reader.number, riders=decoders, ms=elapsed_ms, **vars(progress)
            )
        else:
            self._timeline.record("decode", requests=decoders, ms=elapsed_ms)
        self._report()
        for generation, sampled in zip(self._drawing, result.sampled, strict=True):
            if not generation.job.ended:
                generation.accept(sampled)
        if None in result.sampled:
            # Whatever made the logits go wrong may have gone into the cache too.
            self._drop_ended()
            self.pool.clear()

    def _report(self) -> None:
        for notice in self._planner.take_notices():
            if isinstance(notice, Piece):
                fields = {
                    "request": notice.reader.number,
                    "tokens": notice.tokens,
                    "ms": round(notice.elapsed_ms, 1),
                    "budget_ms": round(notice.budget_ms, 1),
                    "decoded_before": notice.decoded_before,
                    "decoded_beside": notice.decoded_beside,
                }
                _log.info("piece read", **fields)
                self._timeline.record("piece", **fields)
            else:
                sequence = notice.sequence
                self._generations[sequence].job.tell(
                    Yielded(
                        sequence.cached,
                        len(sequence.tokens) - sequence.remaining,
                        len(sequence.tokens),
                        notice.reason,
                    )
                )
                self._timeline.record("yielded", request=sequence.number, reason=notice.reason)
