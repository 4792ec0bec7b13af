"""What each unfinished request is doing now. It is worked out when asked for, so it costs a step nothing."""

from collections.abc import Iterable
from typing import Any, Literal

from bonsai.engine.job import Job, now_ms
from bonsai.schedule.planner import Planner

Phase = Literal["waiting", "parked", "reading", "decoding"]


def open_requests(jobs: Iterable[Job], planner: Planner | None) -> list[dict[str, Any]]:
    """In order of arrival. With no planner, they all wait for a model."""
    phases = _phases(planner) if planner else {}
    positions = {each.number: each.computed for each in planner.started} if planner else {}
    now = now_ms()
    return [
        {
            "request": job.number,
            "model": job.model,
            "phase": _phase_of(job, phases),
            "age_ms": round(now - job.arrived_ms, 1),
            "cached": job.cached_tokens,
            "read": min(positions.get(job.number, 0), job.prompt_tokens),
            "total": job.prompt_tokens,
            "tokens": job.completion_tokens,
        }
        for job in jobs
    ]


def _phase_of(job: Job, phases: dict[int, Phase]) -> Phase:
    phase = phases.get(job.number, "waiting")
    # The planner counts a sequence as decoding once its last chunk is issued, which may be all of its read.
    return "reading" if phase == "decoding" and job.first_token_ms is None else phase


def _phases(planner: Planner) -> dict[int, Phase]:
    """By request, of those that hold a slot. A request with several sequences is parked only if all are."""
    phases: dict[int, Phase] = {sequence.number: "parked" for sequence in planner.started}
    if planner.reading:
        phases[planner.reading.number] = "reading"
    for sequence in planner.decoding:
        phases[sequence.number] = "decoding"
    return phases
