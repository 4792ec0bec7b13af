"""One request, as the planner sees it."""

from dataclasses import dataclass
from functools import cached_property

from bonsai.cache.lease import Lease
from bonsai.schedule.drafts import Drafter


@dataclass(eq=False, kw_only=True)
class Sequence(Lease):
    number: int  # in order of arrival
    deadline_ms: float
    offline: bool = False
    fork: int = 0  # tells the sequences of one request apart
    paused: bool = False  # its next token depends on the others of its request
    patience_ms: float = 0.0  # how much longer its read may be passed over

    @cached_property
    def drafter(self) -> Drafter:
        return Drafter(self.tokens)

    @property
    def urgency(self) -> tuple[bool, float, int]:
        return self.offline, self.deadline_ms, self.number

    @property
    def youth(self) -> tuple[bool, int, int]:
        """The greatest is the first to give up its memory."""
        return self.offline, self.number, self.fork
