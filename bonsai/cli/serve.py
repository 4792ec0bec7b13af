"""`bonsai serve`."""

import argparse
import signal
import sys
import time
from collections.abc import AsyncIterator

import structlog
import trio

from bonsai.config import Config, load_config
from bonsai.engine.engine import open_engine
from bonsai.engine.loading import load
from bonsai.errors import BonsaiError
from bonsai.logs import configure_logs
from bonsai.server.app import App
from bonsai.server.hosting import host, listen, url_of

_log = structlog.get_logger()
_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
_MANY_FILES = 10_240  # the most that macOS grants
_LAST_WORDS_S = 3  # for what is left of each reply to reach its client
_FAILED_LINGER_S = 3  # for a health check to see the 503


def main(arguments: argparse.Namespace) -> None:
    config = load_config(vars(arguments))
    configure_logs(config.log_level)
    _allow_many_sockets()
    trio.run(_serve_until_signalled, config)


def _allow_many_sockets() -> None:
    """A shell's usual limit is 1,024 open files, or 256 on macOS."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = _MANY_FILES if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))


async def _serve_until_signalled(config: Config) -> None:
    app, listener = App(), listen(config)
    with trio.open_signal_receiver(*_STOP_SIGNALS) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(host, app, listener, config)
            nursery.start_soon(_stop_at_signal, signals, app, config, nursery.cancel_scope)
            await _run_engine(config, app, url_of(listener))
            with trio.move_on_after(_LAST_WORDS_S):
                await app.wait_until_quiet()
            nursery.cancel_scope.cancel()


async def _stop_at_signal(
    signals: AsyncIterator[int], app: App, config: Config, everything: trio.CancelScope
) -> None:
    """Ctrl-C gives requests no more time. A second signal, or one during loading, stops at once."""
    grace_ms = config.drain_ms if await anext(signals) == signal.SIGTERM else 0
    _log.info("stopping", grace_ms=grace_ms)
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    if app.engine:
        await app.engine.drain(grace_ms)
    else:
        everything.cancel()


async def _run_engine(config: Config, app: App, url: str) -> None:
    start = time.monotonic()
    loaded = await trio.to_thread.run_sync(load, config, abandon_on_cancel=True)
    async with open_engine(loaded) as engine:
        app.open(engine)
        _log.info("ready", url=url, model=loaded.name, seconds=round(time.monotonic() - start, 1))
        await engine.stopped.wait()
        if engine.device_lost and engine.failure:
            # It cannot be trusted again from inside the process; a supervisor restarts us.
            await trio.sleep(_FAILED_LINGER_S)
            raise BonsaiError(engine.failure.message)
