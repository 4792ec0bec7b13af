"""Decides what each step carries. It has no I/O and no clock; docs/scheduling.md has the rules."""

import bisect
import itertools
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from bonsai.batch import Encoding
from bonsai.cache.placement import CheckpointKind
from bonsai.cache.pool import Pool
from bonsai.config import Config
from bonsai.kernels.layout import SCORED_ROWS, divide_up
from bonsai.runner.plan import MemoryPlan
from bonsai.schedule import rules
from bonsai.schedule.encoder import Encoder
from bonsai.schedule.queues import Queues
from bonsai.schedule.sequence import Sequence
from bonsai.schedule.speed import Speed

# A sequence that yields to a shorter prompt or to an online request is parked, and keeps its memory.
# One that yields for memory is preempted: it loses its slot and pages, and goes back to waiting.
YieldReason = Literal["shorter", "online", "memory"]


class Sharing(NamedTuple):
    """How prefill and decode share the device. These settings may change while the server runs."""

    share: float
    cap_ms: float
    floor_ms: float


@dataclass(frozen=True)
class Step:
    """One forward pass: a token for each decoder, and perhaps a chunk of one prompt."""

    planned_ms: float  # the time at which it was planned
    decoders: list[Sequence]
    prefill: Sequence | None = None
    prefill_start: int = 0  # the position of the chunk's first token
    prefill_tokens: int = 0
    encoding: Encoding | None = None  # in place of the chunk, if the prompt has reached a new image

    @property
    def parts(self) -> list[tuple[Sequence, int]]:
        """Each sequence in the step with its number of tokens, the prefill first."""
        decodes = [(sequence, 1) for sequence in self.decoders]
        if self.prefill is None or self.encoding:
            return decodes
        return [(self.prefill, self.prefill_tokens), *decodes]


@dataclass
class Piece:
    """A run of prefill chunks of one prompt. The planner changes course only between pieces."""

    sequence: Sequence
    overtaken: list[Sequence]  # the parked prefills that wait for this one
    chunks_left: float  # infinite if the piece runs to the end of the prompt
    decoded_before: int  # decode rows between the previous piece and this one
    decoded_beside: int = 0  # decode rows batched into this piece's steps
    chunk_tokens_left: int = 0  # a checkpoint may cut a chunk into several steps
    steps_in_flight: int = 0
    tokens: int = 0
    elapsed_ms: float = 0.0
    budget_ms: float = 0.0  # the decode time that it has earned, set when it ends


@dataclass(frozen=True)
class Yield:
    """A notice that a sequence was parked or preempted."""

    sequence: Sequence
    reason: YieldReason


class Planner:
    """Continuous batching with chunked prefill: pieces of prefill alternate with budgets of decode time.

    The caller takes each step through `next_step`, `issue_step` and `finish_step`, and may have one
    step in flight for each pipeline stage. Devices run steps in order, so a sequence's memory counts
    as updated as soon as its step is issued. Sequences may be added and removed at any time.
    """

    def __init__(
        self,
        config: Config,
        plan: MemoryPlan,
        pool: Pool,
        speed: Speed | None,
        encoder: Encoder | None = None,
    ) -> None:
        self.encoder = encoder  # None if the model reads only text
        self.pool = pool
        self.speed = speed  # None if the chunk size is fixed by the settings
        self.sharing = Sharing(share=config.share, cap_ms=config.cap_ms, floor_ms=config.floor_ms)
        self._config = config
        self._slots = plan.slots
        self._stages = len(plan.layers)
        self._queues = Queues(pool, slots=plan.slots, give_way_ratio=config.give_way_ratio)
        self._notices: list[Piece | Yield] = []
        self._piece: Piece | None = None
        self._last_prefill: Sequence | None = None
        self._decode_budget_ms = 0.0  # owed to the decoders; negative after a step has overshot it
        self._decoded_since_piece = 0
        self._fork_numbers = itertools.count(1)
        self._last_finish_ms = 0.0
        # For the lead-in: when the last prefill ended, and the budget that its last piece earned.
        self._last_prefill_end: tuple[float, float] | None = None

    @property
    def waiting(self) -> list[Sequence]:
        """The sequences without a slot, most urgent first."""
        return self._queues.waiting

    @property
    def started(self) -> list[Sequence]:
        return self._queues.started

    @property
    def reading(self) -> Sequence | None:
        """The prefill that is not parked. One that has run out of patience takes pieces out of turn."""
        prefilling = self._active_prefilling()
        if self._piece and self._piece.sequence in prefilling:
            return self._piece.sequence
        return prefilling[-1] if prefilling else None

    @property
    def decoding(self) -> list[Sequence]:
        """The decoders that are not parked."""
        return self._active_decoding()

    @property
    def parked(self) -> int:
        """How many sequences hold a slot while they wait for a shorter prompt, or for online requests."""
        return len(self.started) - len(self.decoding) - (self.reading is not None)

    def set_sharing(self, sharing: Sharing) -> None:
        self.sharing = sharing
        # Drop the budget earned under the old settings, or a mistaken floor would go on delaying prefill.
        self._decode_budget_ms = min(self._decode_budget_ms, 0)
        self._last_prefill_end = None

    def add(self, sequence: Sequence) -> None:
        self.pool.enqueue(sequence)
        bisect.insort(self.waiting, sequence, key=lambda each: each.queue_order)

    def remove(self, sequence: Sequence, remember: bool = True) -> None:
        """Free the sequence's memory. With `remember`, its state is first saved as a checkpoint."""
        self._queues.remove(sequence)
        self.pool.release(sequence, checkpoint=remember)
        sequence.vectors = None

    def pause(self, sequence: Sequence) -> None:
        """Hold a sequence until `extend` gives it its next token."""
        sequence.paused = True

    def extend(self, sequence: Sequence, token: int) -> None:
        """Append a sampled token, which the sequence's next step will decode."""
        sequence.tokens.append(token)
        sequence.paused = False
        if sequence.slot is None:  # it was preempted while paused
            self.add(sequence)

    def fork(self, parent: Sequence, token: int) -> Sequence:
        """A copy of `parent` with one more token.

        If there is room, it is copied on the device. Otherwise it waits, and starts from a checkpoint.
        """
        child = Sequence(
            chain=parent.chain.extended(token),
            number=parent.number,
            deadline_ms=parent.deadline_ms,
            offline=parent.offline,
            fork=next(self._fork_numbers),
        )
        if len(self.started) < self._slots and self.pool.fork(parent, child):
            self._queues.decoding.append(child)
        else:
            self.pool.save_checkpoint(parent, CheckpointKind.FORK)
            self.add(child)
        return child

    def take_notices(self) -> list[Piece | Yield]:
        """The pieces that have ended and the sequences that have yielded since the last call."""
        notices = self._notices
        self._notices = []
        return notices

    def next_step(self, now_ms: float) -> Step | None:
        """Plan a step. None if nothing can run until a step finishes or a sequence is added."""
        self.pool.prepare_step()
        for sequence in [each for each in self._queues.prefilling if each.load_failed]:
            self._requeue(sequence)
        self._choose_online_or_offline()
        self._allocate_decode_pages()
        self._release_blocking_beams()
        self._end_piece_if_done(now_ms)
        if self._piece is None:
            self._choose_piece(now_ms)

        decoding = self._active_decoding()
        ready = [each for each in decoding if each.remaining and not self.pool.missing_pages(each)]
        if self._piece is not None:
            return self._prefill_step(self._piece, ready, now_ms)
        if not ready:
            return None
        # One micro-batch for each pipeline stage, so that the stages work at the same time.
        micro_batch = divide_up(len(decoding), self._stages)
        return Step(planned_ms=now_ms, decoders=ready[:micro_batch])

    def issue_step(self, step: Step) -> None:
        """Account for a step that has been sent to the device.

        A sequence that is left with no tokens `remaining` now waits for its next one to be sampled.
        """
        for sequence, count in step.parts:
            self.pool.advance(sequence, count)
        # Move this step's decoders to the back, so that the micro-batches take turns.
        self._queues.decoding.sort(key=set(step.decoders).__contains__)

        piece = self._piece
        if piece is None:
            return
        piece.steps_in_flight += 1
        piece.chunk_tokens_left -= step.prefill_tokens
        if self.encoder and step.encoding:
            self.encoder.issue(step.encoding)
            piece.chunk_tokens_left = 0  # it takes the place of a chunk
        if piece.chunk_tokens_left == 0:
            piece.chunks_left -= 1
        if not piece.sequence.remaining:
            self._queues.prefilling.remove(piece.sequence)
            self._queues.decoding.append(piece.sequence)
            piece.sequence.vectors = None

    def finish_step(self, step: Step, busy_ms: float, now_ms: float, paused_ms: float = 0) -> None:
        """Account for a step's time. `busy_ms` is the sum of its stages' times, without `paused_ms`."""
        # Steps overlap in a pipeline, so count only the time since the previous one finished.
        elapsed_ms = max(now_ms - paused_ms - max(step.planned_ms, self._last_finish_ms), 0)
        self._last_finish_ms = now_ms
        if step.prefill is None:
            self._decode_budget_ms -= elapsed_ms
            self._decoded_since_piece += len(step.decoders)
            return

        piece = self._piece
        assert piece
        piece.steps_in_flight -= 1
        piece.tokens += step.prefill_tokens
        piece.elapsed_ms += elapsed_ms
        piece.decoded_beside += len(step.decoders)
        if self.speed and not step.encoding:
            self.speed.observe(
                rows=step.prefill_tokens + len(step.decoders),
                depth=step.prefill_start + step.prefill_tokens // 2,
                elapsed_ms=busy_ms,
            )
        self._update_patience(piece, elapsed_ms)
        self._end_piece_if_done(now_ms)

    def _active_decoding(self) -> list[Sequence]:
        return self._queues.active(self._queues.decoding)

    def _active_prefilling(self) -> list[Sequence]:
        return self._queues.active(self._queues.prefilling)

    def _choose_online_or_offline(self) -> None:
        queues = self._queues
        started = queues.started
        # Online sequences sort first in the waiting list, so its head speaks for all of it.
        only_offline = all(sequence.offline for sequence in started + queues.waiting[:1])
        if queues.serving_offline and not only_offline:
            for sequence in queues.active(started):
                self._park(sequence, reason="online")
        queues.serving_offline = only_offline

    def _allocate_decode_pages(self) -> None:
        """Give each decoder a page for its next token, oldest first, preempting if pages run out."""
        for sequence in sorted(self._active_decoding(), key=lambda each: each.preemption_order):
            while sequence.slot is not None and self.pool.missing_pages(sequence) > self.pool.free_pages:
                if not self._preempt_youngest():
                    return
            if sequence.slot is not None:  # it may have been the youngest itself
                self.pool.allocate_pages(sequence)

    def _release_blocking_beams(self) -> None:
        """A paused beam waits for its siblings, so it must not hold memory that they are waiting for."""
        for beam in [each for each in self._queues.decoding if each.paused]:
            if any(each.number == beam.number for each in self.waiting):
                self.remove(beam)

    def _park(self, sequence: Sequence, reason: YieldReason) -> None:
        self.pool.checkpoint_parked(sequence)
        self._notices.append(Yield(sequence, reason))

    def _requeue(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.add(sequence)

    def _preempt_youngest(self) -> bool:
        """Returns False if that must wait, because the youngest's next token is still being sampled."""
        sequence = max(self.started, key=lambda each: each.preemption_order)
        if sequence.paused:
            self.remove(sequence)  # `extend` queues it again
            return True
        if not sequence.remaining:
            return False
        self._requeue(sequence)
        self._notices.append(Yield(sequence, reason="memory"))
        return True

    def _choose_piece(self, now_ms: float) -> None:
        """Start a piece, unless there is nothing to prefill or the decoders have budget left."""
        while sequence := self._queues.next_prefill():
            self._grant_lead_in(now_ms)
            # A paused beam cannot spend the budget, and may be waiting for this very prefill.
            if self._decode_budget_ms > 0 and not all(each.paused for each in self._active_decoding()):
                return
            if sequence.slot is None:
                if not self._has_room(sequence):
                    if not self._preempt_youngest():
                        return
                    continue  # the pages that it shared with others did not come free, so check again
                self._admit(sequence)
            if not sequence.loads:  # otherwise its prefix is still on its way, and another may go first
                self._start_piece(sequence)
                return
        self._decode_budget_ms = 0.0
        self._decoded_since_piece = 0

    def _grant_lead_in(self, now_ms: float) -> None:
        """When one prefill closely follows another, the decoders get a budget between the two."""
        if self._last_prefill_end and self._config.lead_in:
            ended_ms, budget_ms = self._last_prefill_end
            if rules.leads_in(now_ms - ended_ms, budget_ms, window_ms=self._config.lead_in_ms):
                self._decode_budget_ms += budget_ms
        self._last_prefill_end = None

    def _has_room(self, sequence: Sequence) -> bool:
        return self.pool.free_slots > 0 and self.pool.missing_pages(sequence) <= self.pool.free_pages

    def _admit(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        self.pool.start(sequence)
        sequence.patience_ms = 0.0
        self._queues.prefilling.append(sequence)

    def _start_piece(self, sequence: Sequence) -> None:
        config = self._config
        prefilling = self._active_prefilling()
        overtaken = prefilling[: prefilling.index(sequence)]
        if self._last_prefill and self._last_prefill in overtaken:
            self._park(self._last_prefill, reason="shorter")

        chunk = self._chunk_size(sequence)
        chunks = rules.piece_chunks(config.piece_tokens, chunk, max_chunks=config.max_piece_chunks)
        if not self._active_decoding():
            self._decode_budget_ms = 0.0
            if self._stages > 1:
                # The pipeline drains between pieces. With no decoders to stall, longer ones waste less.
                chunks = config.chunks_per_piece or math.inf
        self._piece = Piece(
            sequence=sequence,
            overtaken=overtaken,
            chunks_left=chunks,
            decoded_before=self._decoded_since_piece,
        )
        self._last_prefill = sequence
        self._decoded_since_piece = 0

    def _prefill_step(self, piece: Piece, decoders: list[Sequence], now_ms: float) -> Step | None:
        if self._is_fully_issued(piece):
            return None
        sequence = piece.sequence
        if piece.chunk_tokens_left == 0:
            piece.chunk_tokens_left = self._chunk_size(sequence)
        if self.encoder and not self.encoder.supply(sequence):
            return self._encoder_step(self.encoder, piece, now_ms)
        tokens = min(piece.chunk_tokens_left, sequence.next_stop - sequence.computed)
        if sequence.prompt_logprobs_done is not None:
            tokens = min(tokens, SCORED_ROWS)  # every row needs room for its logits
        return Step(
            planned_ms=now_ms,
            decoders=decoders if self._config.concurrent_read else [],
            prefill=sequence,
            prefill_start=sequence.computed,
            prefill_tokens=tokens,
        )

    def _encoder_step(self, encoder: Encoder, piece: Piece, now_ms: float) -> Step | None:
        """It takes as long as the chunk would. No decoder rides along, as they share no weights."""
        sequence = piece.sequence
        step_ms = self._config.chunk_ms
        if self.speed:
            step_ms = self.speed.step_ms(piece.chunk_tokens_left, depth=sequence.computed)
        encoding = encoder.next_encoding(sequence, others=self._active_prefilling(), step_ms=step_ms)
        if encoding is None:
            return None
        return Step(now_ms, decoders=[], prefill=sequence, prefill_start=sequence.computed, encoding=encoding)

    def _is_fully_issued(self, piece: Piece) -> bool:
        return piece.chunks_left == 0 or piece.sequence not in self._active_prefilling()

    def _end_piece_if_done(self, now_ms: float) -> None:
        piece = self._piece
        if piece is None or piece.steps_in_flight or not self._is_fully_issued(piece):
            return
        piece.budget_ms = rules.decode_budget(piece.elapsed_ms, **self.sharing._asdict())
        if piece.sequence in self._active_prefilling():
            self._decode_budget_ms += piece.budget_ms
        else:
            self._last_prefill_end = now_ms, piece.budget_ms
        self._notices.append(piece)
        self._piece = None

    def _update_patience(self, piece: Piece, elapsed_ms: float) -> None:
        """A prefill earns patience while it runs, and spends it while it is overtaken."""
        for overtaken in piece.overtaken:
            overtaken.patience_ms -= elapsed_ms
        piece.sequence.patience_ms = rules.patience_after_prefill(
            piece.sequence.patience_ms,
            prefill_ms=elapsed_ms,
            share=self._config.ageing_share,
            burst_ms=self._config.ageing_burst_ms,
        )

    def _chunk_size(self, sequence: Sequence) -> int:
        config = self._config
        if not self.speed:
            return config.chunk or config.max_chunk
        decoders = len(self._active_decoding())
        chunk = self.speed.chunk(
            depth=sequence.computed,
            decode_rows=decoders if config.concurrent_read else 0,
            target_ms=config.chunk_ms,
            efficiency=config.chunk_efficiency,
            max_chunk=config.max_chunk,
        )
        active = len(self._queues.active(self.waiting)) + len(self._active_prefilling()) + decoders
        if active == 1 and not sequence.offline:  # a long step holds up no one
            return min(max(chunk, config.lone_chunk), config.max_chunk)
        return chunk
