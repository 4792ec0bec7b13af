"""Who holds which state slots and KV pages."""

from bonsai.device.layout import PAGE, divide_up
from bonsai.schedule.sequence import Sequence


class Pool:
    def __init__(self, states: int, pages: int) -> None:
        # Taken from the end and put back there, so memory that is never needed is never touched.
        self._slots = list(reversed(range(states)))
        self._pages = list(reversed(range(pages)))

    @property
    def free_slots(self) -> int:
        return len(self._slots)

    @property
    def free_pages(self) -> int:
        return len(self._pages)

    def missing_pages(self, sequence: Sequence) -> int:
        return divide_up(len(sequence.tokens), PAGE) - len(sequence.pages)

    def provide(self, sequence: Sequence) -> None:
        """Give it a slot, and pages for all its tokens."""
        if sequence.slot is None:
            sequence.slot = self._slots.pop()
        sequence.pages += (self._pages.pop() for _ in range(self.missing_pages(sequence)))

    def release(self, sequence: Sequence) -> None:
        if sequence.slot is not None:
            self._slots.append(sequence.slot)
        self._pages += reversed(sequence.pages)
        sequence.slot, sequence.pages, sequence.computed = None, [], 0
