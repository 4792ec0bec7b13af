"""The scheduler actor: a shell around the planner that turns its decisions into steps and events."""

import copy
from dataclasses import dataclass

import structlog
import trio

from bonsai.device.step import Span
from bonsai.engine.device_queue import DeviceLost, StepDone, StepOrder
from bonsai.engine.events import Progress, Queued, Yielded
from bonsai.engine.generation import Generation
from bonsai.engine.job import now_ms
from bonsai.engine.loading import Loaded
from bonsai.engine.timeline import Timeline
from bonsai.schedule.planner import Piece, Planner, Step
from bonsai.schedule.pool import Pool
from bonsai.schedule.sequence import Sequence

_log = structlog.get_logger()


@dataclass(frozen=True)
class JobEnded:
    """Only wakes the scheduler, which then looks at every job; so a full inbox may drop it."""


Message = Generation | JobEnded | StepDone | DeviceLost


class Scheduler:
    def __init__(self, loaded: Loaded, timeline: Timeline, orders: trio.MemorySendChannel[StepOrder]) -> None:
        plan = loaded.plan
        self.pool = Pool(plan.states, plan.pages)
        self._planner = Planner(loaded.config, plan.slots, self.pool, copy.copy(loaded.speed))
        self._timeline, self._orders = timeline, orders
        self._generations: dict[Sequence, Generation] = {}
        self._step: Step | None = None  # on the device
        self._drawing: list[Generation] = []  # those that it makes a token for

    async def run(self, inbox: trio.MemoryReceiveChannel[Message]) -> str:
        """Returns only if the device is lost, with the cause."""
        while True:
            message = await inbox.receive()
            if isinstance(message, DeviceLost):
                return message.cause
            if isinstance(message, Generation):
                self._admit(message)
            elif isinstance(message, StepDone):
                self._finish_step(message)
            self._report()
            self._drop_ended()
            if not self._step:
                self._start_step()
            self._tell_positions()

    def _admit(self, generation: Generation) -> None:
        sequence = generation.sequence
        self._generations[sequence] = generation
        self._planner.add(sequence)
        self._timeline.record("queued", request=sequence.number, total=len(sequence.tokens))
        self._tell_positions()

    def _drop_ended(self) -> None:
        # A step on the device may still write to their memory, but the next one starts after it.
        for sequence, generation in list(self._generations.items()):
            if generation.job.ended:
                del self._generations[sequence]
                self._planner.remove(sequence)
                self._timeline.record("ended", request=sequence.number, outcome=generation.job.outcome)

    def _tell_positions(self) -> None:
        for position, sequence in enumerate(self._planner.waiting, 1):
            generation = self._generations[sequence]
            if generation.queue_position != position:
                generation.queue_position = position
                generation.job.tell(Queued(position))

    def _start_step(self) -> None:
        self._step = step = self._planner.next_step(now_ms())
        self._report()
        if not step:
            return
        spans, self._drawing = [], []
        for sequence, count in step.parts:
            generation, start = self._generations[sequence], sequence.computed
            if generation.job.started_ms is None:
                generation.job.started_ms = now_ms()
                generation.job.tell(Progress(0, start, len(sequence.tokens)))
            if draws := count == sequence.remaining:
                self._drawing.append(generation)
            assert sequence.slot is not None
            spans.append(
                Span(sequence.tokens[start : start + count], start, sequence.slot, sequence.pages, int(draws))
            )
        self._orders.send_nowait(StepOrder(spans, [generation.next_draw() for generation in self._drawing]))

    def _finish_step(self, result: StepDone) -> None:
        step, self._step = self._step, None
        assert step
        self._planner.finish_step(step, result.elapsed_ms, now_ms())
        decoders = [sequence.number for sequence in step.decoders]
        elapsed_ms = round(result.elapsed_ms, 1)
        if not (reader := step.reader):
            self._timeline.record("decode", requests=decoders, ms=elapsed_ms)
        elif generation := self._generations.get(reader):
            progress = Progress(0, reader.computed, len(reader.tokens))
            generation.job.tell(progress)
            self._timeline.record(
                "read", request=reader.number, riders=decoders, ms=elapsed_ms, **vars(progress)
            )
        for generation, sampled in zip(self._drawing, result.sampled, strict=True):
            if not generation.job.ended:
                generation.accept(sampled)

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
                    Yielded(0, sequence.computed, len(sequence.tokens), notice.reason)
                )
                self._timeline.record("yielded", request=sequence.number, reason=notice.reason)
