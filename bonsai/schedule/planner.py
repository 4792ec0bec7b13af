"""Decides what each step carries. It has no I/O and no clock; docs/scheduling.md has the rules."""

import bisect
from dataclasses import dataclass
from typing import Literal

from bonsai.cache.placement import Mark
from bonsai.cache.pool import Pool
from bonsai.config import Config
from bonsai.schedule import rules
from bonsai.schedule.sequence import Sequence
from bonsai.schedule.speed import Speed

# A sequence keeps its state for a shorter read or an online request, but loses it for memory.
YieldReason = Literal["shorter", "online", "memory"]


@dataclass(frozen=True)
class Step:
    decoders: list[Sequence]
    reader: Sequence | None = None
    tokens: int = 0  # of the reader's

    @property
    def parts(self) -> list[tuple[Sequence, int]]:
        read = [(self.reader, self.tokens)] if self.reader else []
        return read + [(sequence, 1) for sequence in self.decoders]


@dataclass
class Piece:
    reader: Sequence
    chunks_left: float
    decoded_before: int  # rows, in the budget since the previous piece
    decoded_beside: int = 0  # rows, in its own steps
    chunk_left: int = 0  # tokens: a checkpoint may cut a chunk into several steps
    tokens: int = 0
    elapsed_ms: float = 0.0
    budget_ms: float = 0.0  # what it earns the decoding slots


@dataclass(frozen=True)
class Yield:
    sequence: Sequence
    reason: YieldReason


class Planner:
    """Call `next_step` and `finish_step` in turns. A sequence must not be removed during its step."""

    def __init__(self, config: Config, slots: int, pool: Pool, speed: Speed | None) -> None:
        self._config, self._slots, self._speed = config, slots, speed
        self.pool = pool
        self.waiting: list[Sequence] = []  # most urgent first
        self._reading: list[Sequence] = []  # each has overtaken those before it
        self._decoding: list[Sequence] = []
        self._notices: list[Piece | Yield] = []
        self._piece: Piece | None = None
        self._last_reader: Sequence | None = None
        self._serving_offline = False
        self._owed_ms = 0.0  # to the decoding slots; below 0 after an overshoot
        self._decoded = 0
        self._last_read_end: tuple[float, float] | None = None  # when, and its last budget

    def add(self, sequence: Sequence) -> None:
        self.pool.expect(sequence)
        bisect.insort(self.waiting, sequence, key=lambda each: each.urgency)

    def remove(self, sequence: Sequence) -> None:
        for group in (self.waiting, self._reading, self._decoding):
            if sequence in group:
                group.remove(sequence)
        self.pool.release(sequence)

    def take_notices(self) -> list[Piece | Yield]:
        notices, self._notices = self._notices, []
        return notices

    def next_step(self, now_ms: float) -> Step | None:
        self.pool.advance_loads()
        for sequence in [each for each in self._reading if each.load_failed]:
            self._requeue(sequence)
        self._choose_class()
        self._grow_decoders()
        if self._piece and self._piece.reader not in self._served(self._reading):
            self._end_piece(self._piece, now_ms)
        while not self._piece and (reader := self._next_reader()):
            self._lead_in(now_ms)
            if self._owed_ms > 0 and self._served(self._decoding):
                break
            if reader.slot is None:
                self._start(reader)
            if reader.slot is not None and not reader.loads:
                self._start_piece(reader)
        else:
            if not self._piece:
                self._owed_ms, self._decoded = 0.0, 0
        decoders = self._served(self._decoding)
        if not (piece := self._piece):
            return Step(decoders) if decoders else None
        reader = piece.reader
        piece.chunk_left = piece.chunk_left or self._chunk(reader)
        riders = decoders if self._config.concurrent_read else []
        return Step(riders, reader, min(piece.chunk_left, reader.next_stop - reader.computed))

    def finish_step(self, step: Step, elapsed_ms: float, now_ms: float) -> None:
        """Afterwards, each of its sequences with nothing `remaining` needs its next token."""
        for sequence, count in step.parts:
            self.pool.advance(sequence, count)
        if not (piece := self._piece):
            self._owed_ms -= elapsed_ms
            self._decoded += len(step.decoders)
            return
        reader = piece.reader
        piece.chunk_left -= step.tokens
        piece.chunks_left -= not piece.chunk_left
        piece.tokens += step.tokens
        piece.elapsed_ms += elapsed_ms
        piece.decoded_beside += len(step.decoders)
        if self._speed:
            self._speed.observe(
                step.tokens + len(step.decoders), reader.computed - step.tokens // 2, elapsed_ms
            )
        self._age(reader, elapsed_ms)
        if not reader.remaining:
            self._reading.remove(reader)
            self._decoding.append(reader)
        if not piece.chunks_left or not reader.remaining:
            self._end_piece(piece, now_ms)

    def _served(self, group: list[Sequence]) -> list[Sequence]:
        return [sequence for sequence in group if sequence.offline == self._serving_offline]

    def _choose_class(self) -> None:
        """Offline requests run only while there is no other."""
        started = self._reading + self._decoding
        offline = all(sequence.offline for sequence in started + self.waiting[:1])
        if self._serving_offline and not offline:
            for sequence in self._served(started):
                self._yield(sequence, "online")
        self._serving_offline = offline

    def _grow_decoders(self) -> None:
        for sequence in sorted(self._served(self._decoding), key=lambda each: each.youth):
            while sequence.slot is not None and self.pool.missing_pages(sequence) > self.pool.free_pages:
                self._evict_youngest()
            if sequence.slot is not None:
                self.pool.grow(sequence)

    def _yield(self, sequence: Sequence, reason: YieldReason) -> None:
        self.pool.save(sequence, Mark.PASSING)
        self._notices.append(Yield(sequence, reason))

    def _requeue(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.add(sequence)

    def _evict_youngest(self) -> None:
        sequence = max(self._reading + self._decoding, key=lambda each: each.youth)
        self._requeue(sequence)
        self._notices.append(Yield(sequence, "memory"))

    def _next_reader(self) -> Sequence | None:
        started, waiting = self._served(self._reading), self._served(self.waiting)
        if not (reads := [each for each in started if not each.loads]):
            has_slot = len(started + self._served(self._decoding)) < self._slots
            return waiting[0] if waiting and has_slot and self._fits(waiting[0]) else None
        for read in reads:
            if read.patience_ms <= 0:
                return read
        return next((each for each in waiting if self._overtakes(each, reads[-1])), reads[-1])

    def _overtakes(self, sequence: Sequence, reader: Sequence) -> bool:
        def is_shorter() -> bool:
            return rules.gives_way(reader.remaining, sequence.remaining, self._config.give_way_ratio)

        # Fitting it looks it up afresh, and its prefix may have been evicted while it waited.
        return (
            is_shorter()
            and not self.pool.will_serve(reader, sequence)
            and self._fits(sequence)
            and is_shorter()
        )

    def _fits(self, sequence: Sequence) -> bool:
        """Whether it could start, if need be on memory that offline requests hold."""
        idle = [each for each in self._reading + self._decoding if each.offline > sequence.offline]
        pages = self.pool.free_pages + sum(len(each.pages) for each in idle)
        return bool(self.pool.free_slots or idle) and self.pool.missing_pages(sequence) <= pages

    def _lead_in(self, now_ms: float) -> None:
        if self._last_read_end and self._config.lead_in:
            ended_ms, budget_ms = self._last_read_end
            if rules.leads_in(now_ms - ended_ms, budget_ms, self._config.lead_in_ms):
                self._owed_ms += budget_ms
        self._last_read_end = None

    def _start(self, sequence: Sequence) -> None:
        """Or frees an offline request's memory instead; pages that it shares may not come free."""
        if not self.pool.free_slots or self.pool.missing_pages(sequence) > self.pool.free_pages:
            self._evict_youngest()
            return
        self.waiting.remove(sequence)
        self.pool.start(sequence)
        sequence.patience_ms = 0.0
        self._reading.append(sequence)

    def _start_piece(self, reader: Sequence) -> None:
        previous, reads = self._last_reader, self._served(self._reading)
        if previous and previous in reads[: reads.index(reader)]:
            self._yield(previous, "shorter")
        if not self._served(self._decoding):
            self._owed_ms = 0.0
        config = self._config
        chunks = rules.piece_chunks(config.piece_tokens, self._chunk(reader), config.max_piece_chunks)
        self._piece, self._last_reader = Piece(reader, chunks, self._decoded), reader
        self._decoded = 0

    def _end_piece(self, piece: Piece, now_ms: float) -> None:
        config = self._config
        piece.budget_ms = rules.decode_budget(piece.elapsed_ms, config.share, config.cap_ms, config.floor_ms)
        if piece.reader in self._served(self._reading):
            self._owed_ms += piece.budget_ms
        else:
            self._last_read_end = now_ms, piece.budget_ms
        self._notices.append(piece)
        self._piece = None

    def _age(self, reader: Sequence, elapsed_ms: float) -> None:
        reads, config = self._served(self._reading), self._config
        for overtaken in reads[: reads.index(reader)]:
            overtaken.patience_ms -= elapsed_ms
        reader.patience_ms = rules.patience_after_reading(
            reader.patience_ms, elapsed_ms, config.ageing_share, config.ageing_burst_ms
        )

    def _chunk(self, reader: Sequence) -> int:
        config = self._config
        if not self._speed:
            return config.chunk or config.max_chunk
        decoders = len(self._served(self._decoding))
        alone = not reader.offline and len(self._served(self.waiting + self._reading)) + decoders == 1
        riders = decoders if config.concurrent_read else 0
        chunk = self._speed.chunk(
            reader.computed, riders, config.chunk_ms, config.chunk_efficiency, config.max_chunk
        )
        return min(max(chunk, config.lone_chunk), config.max_chunk) if alone else chunk
