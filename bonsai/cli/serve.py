"""`bonsai serve`."""

import argparse
import signal
import time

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
_LAST_WORDS_S = 0.2  # for each request's closing error to reach its client
_FAILED_LINGER_S = 3  # for a health check to see the 503


def main(arguments: argparse.Namespace) -> None:
    config = load_config(vars(arguments))
    configure_logs(config.log_level)
    trio.run(_serve_until_signalled, config)


async def _serve_until_signalled(config: Config) -> None:
    app, listener = App(), listen(config)
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with trio.open_nursery() as connections:
            connections.start_soon(host, app, listener, config)
            async with trio.open_nursery() as serving:
                serving.start_soon(_run_engine, config, app, url_of(listener))
                await anext(signals)
                serving.cancel_scope.cancel()
            _log.info("stopping")
            await trio.sleep(_LAST_WORDS_S)
            connections.cancel_scope.cancel()


async def _run_engine(config: Config, app: App, url: str) -> None:
    start = time.monotonic()
    loaded = await trio.to_thread.run_sync(load, config, abandon_on_cancel=True)
    async with open_engine(loaded) as engine:
        app.open(engine)
        _log.info("ready", url=url, model=loaded.name, seconds=round(time.monotonic() - start, 1))
        await engine.stopped.wait()
        # A lost device cannot be trusted again from inside the process; a supervisor restarts us.
        await trio.sleep(_FAILED_LINGER_S)
    raise BonsaiError(engine.failure)
