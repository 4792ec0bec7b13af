"""What the browser tests share: a real server that can be restarted, and opening the page."""

import os
from contextlib import ExitStack

import httpx
from playwright.sync_api import expect

from tools.servers import BONSAI, free_port, running_server

expect.set_options(timeout=60_000)


class PageServer:
    """`bonsai serve` on a free port, which it keeps through restarts. It runs inside its `with` block."""

    def __init__(self, model, *flags):
        self._command = [*BONSAI, "serve", "--model", model, "--context", 2048, *flags]
        self._port = free_port()
        self._running = ExitStack()
        self.url = f"http://127.0.0.1:{self._port}"
        self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self, *more_flags):
        # Small chunks, so that even a short prompt is read in several pieces.
        environment = os.environ | {"BONSAI_CHUNK": "16"}
        running = running_server([*self._command, *more_flags], environment, self._port)
        self.process = self._running.enter_context(running).process

    def stop(self):
        """With SIGTERM, so that requests under way may finish."""
        self._running.close()

    def kill(self):
        self.process.kill()
        self.stop()

    def restart(self):
        self.kill()
        self.start()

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
