"""One request, as the planner sees it."""

from dataclasses import dataclass, field


@dataclass(eq=False)
class Sequence:
    number: int  # in order of arrival
    tokens: list[int]  # the prompt, then the reply so far
    deadline_ms: float
    offline: bool = False

    # What it holds on the device, from when it starts.
    slot: int | None = None
    pages: list[int] = field(default_factory=list)
    computed: int = 0  # tokens that its state and pages account for

    patience_ms: float = 0.0  # how much longer its read may be passed over

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def urgency(self) -> tuple[bool, float, int]:
        return self.offline, self.deadline_ms, self.number

    @property
    def youth(self) -> tuple[bool, int]:
        """The greatest is the first to give up its memory."""
        return self.offline, self.number
