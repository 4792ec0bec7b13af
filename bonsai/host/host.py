"""The host: it owns the engine, and everything that must outlive one.

The server, the Python API and the commands hold only a host. Requests wait in it until their model
serves, so they need not know that another was loaded, or none, or that the device was lost.
"""

import math
import os
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass
from typing import Any, Literal

import structlog
import trio

from bonsai.config import Config
from bonsai.engine.device_queue import DeviceLost
from bonsai.engine.events import Failed, Queued
from bonsai.engine.intake import detokenize, tokenize
from bonsai.engine.job import Job
from bonsai.engine.loading import Loaded
from bonsai.engine.request import Request
from bonsai.engine.timeline import Timeline
from bonsai.engine.watchdog import move_on_after_running
from bonsai.errors import BadRequestError, BonsaiError, InternalError, RequestError
from bonsai.host.catalog import Catalog, Entry, ListedModel, ModelFacts
from bonsai.host.figures import ModelInfo
from bonsai.host.jobs import Jobs
from bonsai.host.loader import DriverError, Loader
from bonsai.host.recovery import Losses
from bonsai.host.resident import Resident
from bonsai.host.turns import Turns
from bonsai.schedule.planner import Sharing

_log = structlog.get_logger()
_STOPPING = Failed("stopping", "the server is stopping")


@dataclass(frozen=True)
class Health:
    status: Literal["ok", "recovering", "stopping", "failed"]
    cause: str = ""


@dataclass(eq=False)
class _Visit:
    """A claim on a model by something other than a job, such as a call to tokenize."""

    failure: Failed | None = None

    def fail(self, failure: Failed) -> None:
        self.failure = failure


class Host:
    """From `open_host`. `start()` or `load()` must have succeeded before anything is asked of it."""

    def __init__(self, loader: Loader, nursery: trio.Nursery) -> None:
        self.config: Config = loader.config
        self.timeline = Timeline()
        self.failure: Failed | None = None  # once set, every new request gets this error
        self.stopped = trio.Event()  # set when no request is left, and none will be taken
        self._loader = loader  # the default model's
        self._nursery = nursery
        self._catalog = Catalog(self.config)
        self._jobs = Jobs(self.config, self.timeline, nursery, on_end=self._job_ended)
        self._turns: Turns[Job | _Visit] = Turns()
        self._resident = Resident(
            self.config, self.timeline, self._jobs, nursery, stopped=self.stopped, on_loss=self._device_lost
        )
        self._loading = trio.Lock()  # held through each load, unload and recovery
        self._changed = trio.lowlevel.ParkingLot()  # woken when a claim comes or goes, or a model does
        self._recovering_from: str | None = None
        self._losses = Losses()
        self._load_errors: dict[str, str] = {}  # by model: why its last load failed

    # Starting and stopping

    async def start(self) -> None:
        """Load the default model, and find the further ones."""
        await self.load()
        async with self._visit(None):  # so that its idle time counts only from when clients can come
            await self._catalog.add_further_models(owns_process=self._loader.owns_process)

    async def load(self) -> None:
        """Load the default model. Only the first call raises the load's own error."""
        if self._catalog:
            await self.preload(None)
            return
        async with self._loading:
            loaded = await self._loader.load()
            entry = Entry(loaded.name, loaded.model, self._loader)
            self._catalog.add(entry)
            await self._serve(entry, loaded)
        self._nursery.start_soon(self._follow_turns)

    async def unload(self) -> None:
        """Free the model once it has no request left. The next request loads it again."""
        async with self._loading:
            while self._turns.serving and self._turns.idle_since_s() is None:
                await self._changed.park()
            await self._unload("asked")

    async def drain(self, grace_ms: float) -> None:
        """Take no more requests, and stop when the accepted ones are done or out of time."""
        self.failure = self.failure or _STOPPING
        if self._jobs:
            with move_on_after_running(grace_ms / 1000):
                await self.stopped.wait()
        self.stop()

    def stop(self, failure: Failed = _STOPPING) -> None:
        """Fail every request, and refuse all later ones."""
        if self.failure in (None, _STOPPING):
            self.failure = failure
        for job in self._jobs:
            job.fail(failure)
        self.stopped.set()
        self._changed.unpark_all()

    async def flush_cache(self) -> None:
        """Wait, for up to flush_timeout_ms, until the disk cache has been written."""
        await self._resident.flush_cache()

    # Models

    @property
    def model(self) -> ModelInfo:
        """The one that was loaded last."""
        return self._resident.info

    def models(self) -> list[ListedModel]:
        """In the settings' order, so the default is first."""
        return [entry.listed(loaded=entry.name == self._turns.serving) for entry in self._catalog]

    def resolve(self, name: str | None) -> str:
        """The listed name. An alias, or no name, means the default model."""
        return self._catalog.find(name).name

    async def describe(self, name: str | None) -> ModelFacts:
        await trio.lowlevel.checkpoint()
        return self._catalog.find(name).facts

    def context_of(self, name: str | None) -> int:
        """As the model's last load planned it. Before its first load, the most that it may be."""
        return self._catalog.find(name).context

    async def preload(self, name: str | None) -> None:
        """Wait until the model serves, taking a turn as a request does."""
        async with self._visit(name):
            pass

    def keep_loaded(self, name: str | None, idle_ms: float | None) -> None:
        """Use this in place of idle_unload_ms until the model is next unloaded. Here, 0 means at once."""
        self._catalog.find(name).idle_ms = idle_ms
        self._changed.unpark_all()

    def unloads_in_s(self) -> float | None:
        """If no further request comes. None if no model is loaded, or if it stays."""
        limit_s = self._idle_limit_s()
        if limit_s == math.inf:
            return None
        return max(min(self._unload_at_s() - trio.current_time(), limit_s), 0)

    # Requests

    def submit(self, request: Request) -> Job:
        """Queue a request. The caller must cancel the job if it stops listening."""
        if self.failure:
            raise _as_error(self.failure)
        model = self._servable(request.model)
        if request.branches > self.config.max_choices:
            raise BadRequestError(f"n, best_of and beam_width may be at most {self.config.max_choices}")
        engine = self._resident.engine
        backlog = engine.intake_backlog if engine else 0
        job = self._jobs.admit(request, model, slots=self.model.slots, intake_backlog=backlog)
        self._hand_over(self._turns.add(job, model, trio.current_time()))
        if not self._turns.is_admitted(job):
            self._nursery.start_soon(self._keep_alive, job)
        return job

    async def tokenize(self, request: Request) -> tuple[list[int], list[str]]:
        """The prompt's tokens, and the request's notices."""
        async with self._visit(request.model) as loaded:
            return await tokenize(request, loaded)

    async def detokenize(self, tokens: list[int], model: str | None = None) -> str:
        async with self._visit(model) as loaded:
            return await detokenize(tokens, loaded)

    # Watching and steering

    @property
    def sharing(self) -> Sharing:
        return self._resident.sharing

    def set_sharing(self, *, share: float, cap_ms: float, floor_ms: float) -> None:
        self._resident.set_sharing(Sharing(share=share, cap_ms=cap_ms, floor_ms=floor_ms))

    def health(self) -> Health:
        """A host is well with no model in memory too, since a request is all that it takes to load one."""
        if self.failure:
            status: Literal["stopping", "failed"] = "stopping" if self.failure is _STOPPING else "failed"
            return Health(status, self.failure.message)
        if self._recovering_from:
            return Health("recovering", self._recovering_from)
        return Health("ok")

    def model_state(self) -> dict[str, Any]:
        """Which model is in memory, or on its way in or out, and how many requests wait for each."""
        return {
            "model": self._resident.entry.name,
            "model_state": self._resident.state,
            "waiting_for": dict(Counter(self._turns.waiting.values())),
        }

    def state(self) -> dict[str, Any]:
        """The fields of the timeline's `state` event."""
        return {
            **asdict(self.health()),
            **self._resident.figures.state(self._resident.engine, self.model, self._jobs),
            **self.model_state(),
            "load_errors": dict(self._load_errors),
            "sharing": self.sharing._asdict(),
        }

    def cache_report(self) -> dict[str, Any]:
        return self._resident.figures.cache_report(self._resident.engine)

    async def clear_cache(self) -> None:
        """Of every model, as they share the disk."""
        async with self._loading:
            await self._resident.clear_cache()

    # Waiting for a model

    def _servable(self, name: str | None) -> str:
        """The listed name. After `bonsai rm`, a load that must fail should not evict another model."""
        entry = self._catalog.find(name)
        if entry.name != self._turns.serving and not os.path.exists(entry.files.weights):
            cause = "its file has gone since the server started"
            self._load_errors[entry.name] = cause
            raise InternalError(f"{entry.name} cannot be loaded: {cause}")
        return entry.name

    @asynccontextmanager
    async def _visit(self, name: str | None) -> AsyncIterator[Loaded]:
        """Wait for the model's turn, and keep it loaded through the block."""
        visit = _Visit()
        self._hand_over(self._turns.add(visit, self._servable(name), trio.current_time()))
        try:
            while not self._turns.is_admitted(visit):
                if failure := self.failure if self.stopped.is_set() else visit.failure:
                    raise _as_error(failure)
                await self._changed.park()
            assert self._resident.engine
            yield self._resident.engine.loaded
        finally:
            self._release(visit)

    async def _keep_alive(self, job: Job) -> None:
        """Not at once: a stream's first event sends its headers, after which no error can be a status."""
        while job in self._turns.waiting:
            with trio.move_on_after(self.config.heartbeat_ms / 1000):
                await job.wait_until_ended()
            waiting = list(self._turns.waiting)
            if job in waiting:
                job.tell(Queued(position=waiting.index(job) + 1))

    def _hand_over(self, admitted: list[Job | _Visit]) -> None:
        for claim in admitted:
            assert self._resident.engine
            if isinstance(claim, Job):
                self._resident.engine.add(claim)
        self._changed.unpark_all()

    def _release(self, claim: Job | _Visit) -> None:
        self._hand_over(self._turns.remove(claim, trio.current_time()))

    def _job_ended(self, job: Job) -> None:
        if self._resident.engine:
            self._resident.engine.notice_ended_job()
        self._release(job)
        if self.failure and not self._jobs:
            self.stopped.set()

    # Switching and unloading

    def _idle_limit_s(self) -> float:
        if not self._turns.serving:
            return math.inf
        idle_ms = self._resident.entry.idle_ms
        if idle_ms is None:
            idle_ms = self.config.idle_unload_ms or math.inf
        return idle_ms / 1000

    def _unload_at_s(self) -> float:
        since_s = self._turns.idle_since_s()
        return math.inf if since_s is None else since_s + self._idle_limit_s()

    def _next_move_at_s(self) -> float:
        if self.stopped.is_set():
            return math.inf
        if self._recovering_from:
            return -math.inf
        return min(self._turns.switch_at_s(), self._unload_at_s())

    async def _follow_turns(self) -> None:
        """The task that makes every load and unload after the first."""
        while True:
            while (move_at_s := self._next_move_at_s()) > trio.current_time():
                with trio.move_on_at(move_at_s):
                    await self._changed.park()
            async with self._loading:
                if self._next_move_at_s() <= trio.current_time():  # a request may have come meanwhile
                    await self._move()

    async def _move(self) -> None:
        lost = self._recovering_from
        try:
            if lost:
                await self._recover()
            elif self._turns.serving:
                await self._unload("switch" if self._turns.next_model else "idle")
            else:
                await self._load_next()
        except Exception as error:
            # The model's memory may still be taken, or the device gone: only a new process can tell.
            cause = self._cause_of(error)
            if not self.stopped.is_set():
                self._give_up(f"{lost}; the model could not be loaded again: {cause}" if lost else cause)

    async def _serve(self, entry: Entry, loaded: Loaded | None = None) -> None:
        self._load_errors.pop(entry.name, None)
        load_s = await self._resident.open(entry, loaded, after_loss=bool(self._recovering_from))
        self._recovering_from = None
        self._hand_over(self._turns.begin(entry.name, trio.current_time(), load_s=load_s))

    async def _unload(self, reason: Literal["switch", "idle", "asked"]) -> None:
        name = self._turns.serving
        self._turns.end()
        if name and name not in self._turns.waiting.values():  # or the time may be meant for its next turn
            self._resident.entry.idle_ms = None
        await self._resident.close(reason)
        if reason != "asked":
            _log.info("model unloaded", model=name, reason=reason)

    async def _load_next(self) -> None:
        entry = self._catalog.find(self._turns.next_model)
        started = trio.current_time()
        try:
            await self._serve(entry)
        except DriverError:
            raise
        except Exception as error:
            _log.error("model not loaded", model=entry.name, cause=str(error))
            cause = self._cause_of(error)
            self._load_errors[entry.name] = cause
            failure = Failed("internal", f"{entry.name} could not be loaded: {cause}")
            for claim, model in self._turns.waiting.items():
                if model == entry.name:
                    claim.fail(failure)
                    self._release(claim)
        else:
            _log.info("model loaded", model=entry.name, seconds=round(trio.current_time() - started, 1))
            return
        entry.loader.return_freed_memory()  # out here, where the traceback no longer holds any

    def _cause_of(self, error: Exception) -> str:
        """For clients. An unexpected error is logged in full."""
        if not isinstance(error, BonsaiError):
            _log.error("load or unload failed", exc_info=error)
        return self._resident.entry.without_paths(str(error) or type(error).__name__)

    # Recovery from a lost device

    def _device_lost(self, loss: DeviceLost) -> None:
        _log.error("device lost", cause=loss.cause)
        failure = Failed("internal", loss.cause)
        was_serving = self._turns.serving is not None
        self._turns.end()
        # A request that has not started has sent no text, so it can wait for the next engine.
        for job in self._jobs:
            if job.started_ms is not None or job.pins:
                job.fail(failure)
        if loss.hung or self.failure:
            # A call that is stuck in the driver cannot be undone, and a stopping server needs no reload.
            self.stop(failure)
        elif not was_serving:
            return  # the load or unload that is under way sees the loss
        elif not self._losses.record(trio.current_time()):
            self._give_up(f"{loss.cause}; {self._losses.describe()}")
        else:
            self._recovering_from = loss.cause
            self._changed.unpark_all()

    async def _recover(self) -> None:
        """With the same model, even if another waits: it has run here, so a failure is the device's."""
        started = trio.current_time()
        await self._resident.close("lost")
        if not self.stopped.is_set():
            await self._serve(self._resident.entry)
            _log.info("model loaded again", seconds=round(trio.current_time() - started, 1))

    def _give_up(self, cause: str) -> None:
        _log.error("giving up on the device", cause=cause)
        self.stop(Failed("internal", cause))


def _as_error(failure: Failed) -> RequestError:
    kind = InternalError if failure.code == "internal" else RequestError
    return kind(failure.message, failure.code)


@asynccontextmanager
async def open_host(loader: Loader) -> AsyncIterator[Host]:
    """A host that has not loaded its model yet. Leaving the block stops it."""
    async with trio.open_nursery() as nursery:
        host = Host(loader, nursery)
        try:
            yield host
        finally:
            host.stop()
            if loader.owns_process:
                await host.flush_cache()  # the process is about to exit, which frees the rest
            else:
                await _unload_for_good(host)
            nursery.cancel_scope.cancel()


async def _unload_for_good(host: Host) -> None:
    try:
        with trio.CancelScope(shield=True):
            await host.unload()
    except BonsaiError as error:
        # The caller can do nothing about it, and may be on its way out with an error of its own.
        _log.error("the model's memory could not be given back", cause=str(error))
