"""What one sequence holds of the pool."""

from array import array
from collections import deque
from dataclasses import dataclass, field

from bonsai.cache.chain import Chain
from bonsai.cache.lookup import Found
from bonsai.cache.placement import Mark
from bonsai.cache.stores import Entry
from bonsai.cache.tiers import Load


@dataclass(eq=False, kw_only=True)
class Lease:
    chain: Chain
    marks: dict[int, Mark] = field(default_factory=dict)  # where checkpoints are wanted
    pins_for_good: bool = False  # its blocks and its protected checkpoint outlast it
    scored: int | None = None  # while its prompt's own logprobs are wanted: the rows that have given theirs

    cached: int = 0  # tokens that it began with; while it waits, what it can expect
    matched: int = 0  # tokens that agreed with cached KV

    slot: int | None = None
    pages: "array[int]" = field(default_factory=lambda: array("i"))  # each step copies it
    computed: int = 0  # tokens that its state and pages account for, once `loads` is empty
    saved: int = 0  # the position of its last checkpoint
    shared: list[Entry] = field(default_factory=list)  # its first pages, which the cache knows of
    protected: list[Found] = field(default_factory=list)
    loads: deque[Load] = field(default_factory=deque)

    @property
    def tokens(self) -> list[int]:
        """The prompt, then the reply so far."""
        return self.chain.tokens

    @property
    def reusable(self) -> int:
        """The tokens whose logits it does not need."""
        return len(self.tokens) - 1 if self.scored is None else self.scored

    @property
    def remaining(self) -> int:
        return len(self.tokens) - (self.cached if self.slot is None else self.computed)

    @property
    def next_stop(self) -> int:
        """A step must end here, for its state to be saved."""
        return min(
            (position for position in self.marks if position > self.computed), default=len(self.tokens)
        )

    @property
    def load_failed(self) -> bool:
        return bool(self.loads) and not self.loads[0].entry.stored
