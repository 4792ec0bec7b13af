"""What the host reports of its model. It answers with no engine too, and its counters never go back."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from bonsai.engine.engine import Engine
from bonsai.engine.job import Job
from bonsai.engine.loading import Loaded
from bonsai.host.open_requests import open_requests
from bonsai.kernels.layout import PAGE

Report = dict[str, Any]  # as `Pool.report` makes it
_TIERS = ("device", "host", "disk")
_TOTALS = ("hits", "misses", "prompt_tokens", "cached_tokens", "read_ahead_tokens", "images_encoded")
_STORE_TOTALS = ("hits", "misses", "stores", "evictions")


@dataclass(frozen=True)
class ModelInfo:
    name: str
    device: str
    kernels: str
    on_gpu: bool
    context: int
    slots: int
    parking: int  # further slots, which let a request overtake when the others are taken
    kv_tokens: int
    sees: bool
    planned_bytes: dict[str, int]  # device memory, by use

    @classmethod
    def of(cls, loaded: Loaded, name: str) -> Self:
        plan = loaded.plan
        return cls(
            name=name,
            device=loaded.runner.device,
            kernels=loaded.runner.kernels,
            on_gpu=not all(device.is_cpu for device in loaded.runner.devices),
            context=plan.context,
            slots=plan.slots,
            parking=plan.states - plan.slots,
            kv_tokens=plan.pages * PAGE,
            sees=loaded.images is not None,
            planned_bytes={
                "weight": plan.weight_bytes,
                "kv": plan.kv_bytes,
                "state": plan.state_bytes,
                "scratch": plan.scratch_bytes,
            },
        )


class Figures:
    def __init__(self) -> None:
        self._past: Report = {}  # the cache's report when the last engine was closed

    def state(self, engine: Engine | None, model: ModelInfo, jobs: Iterable[Job]) -> dict[str, Any]:
        planner = engine.scheduler.planner if engine and not engine.loss else None
        requests = open_requests(jobs, planner)
        waiting = sum(request["phase"] == "waiting" for request in requests)
        state = {
            "open_requests": requests,
            "waiting": waiting,
            "running": len(requests) - waiting,
            "slots": model.slots,
            "parking": model.parking,
            "slots_used": 0,
            "parked": 0,
            "context": model.context,
            "kv_tokens": model.kv_tokens,
            "kv_tokens_used": 0,
            "kv_tokens_cached": 0,
            "read_rate": None,
            "cache": self.cache_report(engine),
        }
        if not engine or not planner:
            return state
        plan = engine.loaded.plan
        pool = engine.scheduler.pool
        return state | {
            "slots_used": plan.states - pool.free_slots,
            "parked": planner.parked,
            "kv_tokens_used": (plan.pages - pool.free_pages) * PAGE,
            "kv_tokens_cached": pool.idle_pages * PAGE,
            "read_rate": round(planner.speed.best_rate, 1) if planner.speed else None,
        }

    def cache_report(self, engine: Engine | None) -> Report:
        """The engine's own report, with the counts of earlier engines added."""
        if not engine:
            return self._past
        read_ahead = engine.scheduler.read_ahead
        report = engine.scheduler.pool.report()
        report |= {"read_ahead_pending": read_ahead.pending, "read_ahead_tokens": read_ahead.tokens_read}
        encoder = engine.scheduler.encoder
        report["images_encoded"] = encoder.images_encoded if encoder else 0
        if not self._past:
            return report
        for name in _TOTALS:
            report[name] += self._past[name]
        for tier in _TIERS:
            for store, figures in report[tier].items():
                past = self._past[tier][store]
                for name in _STORE_TOTALS:
                    figures[name] += past[name]
                figures["peak_bytes"] = max(figures["peak_bytes"], past["peak_bytes"])
        return report

    def carry_over(self, engine: Engine) -> None:
        """Keep the counts of an engine that is being closed. Only its disk tier keeps its entries."""
        self._past = self.cache_report(engine) | {"read_ahead_pending": 0}
        self.forget_entries("device")
        self.forget_entries("host")

    def forget_entries(self, tier: str) -> None:
        if self._past:
            for figures in self._past[tier].values():
                figures["entries"] = 0
                figures["bytes"] = 0
