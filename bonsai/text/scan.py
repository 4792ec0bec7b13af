"""Looking for markers in text that arrives a piece at a time."""

from collections.abc import Sequence


def split_at(text: str, markers: Sequence[str]) -> tuple[str, str | None, str]:
    """What is before the first marker, the marker, and the rest. With none, the rest might become one.

    The marker that ends first wins, so that the way the text arrives makes no difference.
    """
    found = [(start + len(marker), start) for marker in markers if (start := text.find(marker)) >= 0]
    if found:
        end, start = min(found)
        return text[:start], text[start:end], text[end:]
    longest, firsts = max(map(len, markers), default=0), {marker[0] for marker in markers}
    for start in range(max(len(text) - longest, 0), len(text)):
        if text[start] in firsts and any(marker.startswith(text[start:]) for marker in markers):
            return text[:start], None, text[start:]
    return text, None, ""
