"""What the browser tests share: a real server that can be restarted, and opening the page."""

import os
from contextlib import ExitStack, contextmanager
from subprocess import Popen

import httpx
from playwright.sync_api import expect

from tools.servers import BONSAI, free_port, running_server

expect.set_options(timeout=60_000)


class PageServer:
    """`bonsai serve` on a free port, which it keeps through restarts. It runs inside its `with` block."""

    def __init__(self, model, *flags, program=BONSAI):
        self._command = [*program, "serve", "--model", model, "--context", 2048, *flags]
        self._port = free_port()
        self._running = ExitStack()
        self.url = f"http://127.0.0.1:{self._port}"
        self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        # Small chunks, so that even a short prompt is read in several pieces.
        environment = os.environ | {"BONSAI_CHUNK": "16"}
        running = running_server(self._command, environment, self._port)
        self.process = self._running.enter_context(running).process

    @contextmanager
    def starting(self):
        """A server that is not waited for, and is killed after the block."""
        with Popen([*map(str, self._command), "--port", str(self._port)]) as process:
            try:
                yield
            finally:
                process.kill()

    def kill(self):
        self.process.kill()
        self._running.close()

    def ask(self, method, path, **options):
        return httpx.request(method, self.url + path, trust_env=False, timeout=60, **options)


def wait_until_connected(page):
    expect(page.locator("#connection")).to_have_class("ready")


def visit(page, url):
    page.goto(url)
    wait_until_connected(page)


def ask(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
