"""The scheduler's rules, as pure functions. Times are in milliseconds."""

import math


def decode_budget(piece_ms: float, share: float, cap_ms: float, floor_ms: float) -> float:
    """What the decoding slots get between two pieces."""
    earned = max(share, 0) * max(piece_ms, 0)
    return max(floor_ms, 0, min(earned, cap_ms if cap_ms > 0 else math.inf))


def piece_chunks(piece_tokens: int | None, chunk: int, most: int) -> float:
    """The chunks in a piece; infinite if it reads the rest of the prompt."""
    if piece_tokens is None:
        return 1
    return min(max(piece_tokens // chunk, 1), most) if piece_tokens else math.inf


def leads_in(since_last_read_ms: float, budget_ms: float, window_ms: float) -> bool:
    """Whether a read follows another so closely that the two would feel like one stall."""
    return since_last_read_ms <= window_ms + budget_ms


def gives_way(reader_remaining: int, waiting_remaining: int, ratio: float) -> bool:
    return waiting_remaining <= ratio * reader_remaining


def patience_after_reading(patience_ms: float, read_ms: float, share: float, burst_ms: float) -> float:
    """How long a read may be passed over and still have `share` of the reading time."""
    return min(patience_ms + read_ms * (1 - share) / share, burst_ms)
