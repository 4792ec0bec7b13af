"""From what is cached to the longest prefix that can be served, and back.

A prompt is cut into spans. A group is layers that remember alike: to go on after a span it needs
its last `window` spans, or with a window of 0 all of them. A rank is one device of a layer split.
"""

from collections.abc import Container, Mapping

Shard = tuple[str, int, int]  # group, span, rank


def servable(present: Container[Shard], group: str, window: int, spans: int, ranks: int) -> set[int]:
    """The lengths, in spans, that one group can serve."""
    lengths, run = {0}, 0
    for span in range(spans):
        run = run + 1 if all((group, span, rank) in present for rank in range(ranks)) else 0
        if run == span + 1 or 0 < window <= run:
            lengths.add(span + 1)
    return lengths


def fold(present: Container[Shard], windows: Mapping[str, int], spans: int, ranks: int) -> int:
    """The longest length, in spans, that every group can serve."""
    return max(set.intersection(*(servable(present, *group, spans, ranks) for group in windows.items())))


def unfold(length: int, windows: Mapping[str, int], ranks: int) -> set[Shard]:
    """What must be pinned and loaded to serve `length` spans."""
    return {
        (group, span, rank)
        for group, window in windows.items()
        for span in range(max(length - window, 0) if window else 0, length)
        for rank in range(ranks)
    }
