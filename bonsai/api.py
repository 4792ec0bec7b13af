"""Bonsai inside a Python program, with no server. Settings and parameters are those of docs/api.md."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from threading import Thread
from typing import Any, Self

import structlog
import trio

from bonsai.config import Config, config_from
from bonsai.engine.engine import Engine, open_engine
from bonsai.engine.events import Event, Failed
from bonsai.engine.job import Job
from bonsai.engine.loading import load
from bonsai.engine.reply import Reply, gather
from bonsai.engine.request import Request, parse_request
from bonsai.errors import BadRequestError, NotStartedError, first_cause, request_error
from bonsai.logs import configure_own_logs

Messages = Sequence[Mapping[str, Any]]
_PARAMETERS = {*Request.model_fields, "max_completion_tokens", "num_return_sequences", "chat_template_kwargs"}


class Stream:
    """A request's events, the last of them `Done`. A failure is raised."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.id = job.id

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if isinstance(event := await anext(self._job), Failed):
            raise request_error(event.code, event.message)
        return event


class AsyncBonsai:
    """From `open_bonsai`. A `timeout` is in seconds."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._open = True

    @contextmanager
    def stream(self, *, timeout: float | None = None, **parameters: Any) -> Iterator[Stream]:
        """Leaving the block cancels the request."""
        if not self._open:
            raise NotStartedError("this Bonsai has been closed")
        if unknown := parameters.keys() - _PARAMETERS:
            raise BadRequestError(f"there is no parameter {min(unknown)!r}")
        job = self._engine.submit(parse_request({"timeout_ms": timeout and 1000 * timeout} | parameters))
        try:
            yield Stream(job)
        finally:
            job.cancel()

    async def complete(
        self, prompt: str | Sequence[int], *, timeout: float | None = None, **parameters: Any
    ) -> Reply:
        return await self._whole(
            prompt=prompt if isinstance(prompt, str) else list(prompt), timeout=timeout, **parameters
        )

    async def chat(self, messages: Messages, *, timeout: float | None = None, **parameters: Any) -> Reply:
        return await self._whole(messages=list(messages), timeout=timeout, **parameters)

    async def _whole(self, **parameters: Any) -> Reply:
        with self.stream(**parameters) as events:
            return gather(events.id, [event async for event in events])


@asynccontextmanager
async def open_bonsai(
    model: str = Config.model_fields["model"].default, **settings: Any
) -> AsyncIterator[AsyncBonsai]:
    config = config_from({"model": str(model), "log_level": "warning"} | settings)
    if not structlog.is_configured():
        configure_own_logs(config.log_level)
    loaded = await trio.to_thread.run_sync(load, config, abandon_on_cancel=True)
    try:
        async with open_engine(loaded) as engine:
            bonsai = AsyncBonsai(engine)
            try:
                yield bonsai
            finally:
                bonsai._open = False
    except BaseExceptionGroup as group:
        # The engine's nursery is no business of the caller's, who expects its own error back.
        if len(group.exceptions) > 1:
            raise
        error = group.exceptions[0]
    else:
        return
    raise error


class Bonsai:
    """The blocking form. Any number of threads may call it at once."""

    def __init__(self, model: str = Config.model_fields["model"].default, **settings: Any) -> None:
        self._open = partial(open_bonsai, model, **settings)
        self._running: tuple[AsyncBonsai, trio.lowlevel.TrioToken, trio.Event, Thread] | None = None

    def start(self) -> Self:
        async def run() -> None:
            async with self._open() as bonsai:
                ready.set_result((bonsai, trio.lowlevel.current_trio_token(), closing := trio.Event()))
                await closing.wait()

        def host() -> None:
            try:
                trio.run(run)
            except BaseException as error:
                if ready.done():
                    raise
                ready.set_exception(first_cause(error))

        if not self._running:
            ready: Future[tuple[AsyncBonsai, trio.lowlevel.TrioToken, trio.Event]] = Future()
            (thread := Thread(target=host, name="bonsai", daemon=True)).start()
            self._running = *ready.result(), thread
        return self

    def close(self) -> None:
        running, self._running = self._running, None
        if running:
            _, token, closing, thread = running
            token.run_sync_soon(closing.set)
            thread.join()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *error: object) -> None:
        self.close()

    def complete(
        self, prompt: str | Sequence[int], *, timeout: float | None = None, **parameters: Any
    ) -> Reply:
        return self._call(partial(AsyncBonsai.complete, prompt=prompt, timeout=timeout, **parameters))

    def chat(self, messages: Messages, *, timeout: float | None = None, **parameters: Any) -> Reply:
        return self._call(partial(AsyncBonsai.chat, messages=messages, timeout=timeout, **parameters))

    def _call(self, method: Callable[[AsyncBonsai], Awaitable[Reply]]) -> Reply:
        async def run() -> None:
            with scope:
                try:
                    result.set_result(await method(bonsai))
                except Exception as error:
                    result.set_exception(error)
                finally:
                    if not result.done():
                        result.set_exception(NotStartedError("this Bonsai has been closed"))

        if not self._running:
            raise NotStartedError("call start() first, or use a `with` block")
        bonsai, token, *_ = self._running
        result, scope = Future[Reply](), trio.CancelScope()
        try:
            token.run_sync_soon(trio.lowlevel.spawn_system_task, run)
            return result.result()
        except trio.RunFinishedError:
            raise NotStartedError("this Bonsai has been closed") from None
        except KeyboardInterrupt:
            token.run_sync_soon(scope.cancel)
            raise
