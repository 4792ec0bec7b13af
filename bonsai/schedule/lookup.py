"""Finding the earlier passage that a sequence seems to be repeating."""

from typing import Any

import numpy as np

_KEY_TOKENS = 3
_LONGEST_CHECKED = 12
_ROOM_TO_GROW = 4096


class Lookup:
    """`source` is where the passage goes on, after `agreeing` tokens. A token costs alike at any length."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens  # it grows
        self.seen = len(tokens)
        self.source = self.agreeing = 0
        # By the hash of three tokens, the last position that followed them.
        self._table = np.zeros(1 << (2 * (len(tokens) + _ROOM_TO_GROW)).bit_length(), np.int32)
        ids = np.array(tokens, np.int64)
        self._table[self._hash(ids[:-3], ids[1:-2], ids[2:-1])] = np.arange(_KEY_TOKENS, len(ids))
        self._search()

    def advance(self) -> bool:
        """Takes in the next token, and says whether the passage had it."""
        right = bool(self.source) and self._tokens[self.source] == self._tokens[self.seen]
        self.source, self.agreeing = (self.source + 1, self.agreeing + 1) if right else (0, 0)
        self.seen += 1
        self._search()
        return right

    def continuation(self, count: int) -> list[int]:
        """A passage that runs into the present goes round again."""
        period = self.seen - self.source
        return [self._tokens[self.source + ahead % period] for ahead in range(count if self.source else 0)]

    def _hash(self, first: Any, second: Any, third: Any) -> Any:
        return (first * 2_654_435_761 + second * 2_246_822_519 + third * 3_266_489_917) >> 8 & len(
            self._table
        ) - 1

    def _search(self) -> None:
        tokens, end = self._tokens, self.seen
        if end < _KEY_TOKENS:
            return
        key = self._hash(*tokens[end - _KEY_TOKENS : end])
        found, self._table[key] = int(self._table[key]), end
        most = min(found, _LONGEST_CHECKED)
        agreeing = next(
            (back for back in range(most) if tokens[found - 1 - back] != tokens[end - 1 - back]), most
        )
        if agreeing >= _KEY_TOKENS and agreeing > self.agreeing:
            self.source, self.agreeing = found, agreeing
