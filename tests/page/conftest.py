"""The page in headless Chromium, against the real server: pytest tests/page/check_*.py"""

import shutil
from contextlib import ExitStack

import pytest

# Playwright is imported inside the fixtures, as a plain `pytest` loads this file and needs no browser.


@pytest.fixture(scope="module")
def browser_flags():
    return []


@pytest.fixture(scope="module")
def browser(browser_flags):
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    assert chromium, "install Chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=browser_flags)


@pytest.fixture
def new_tab(browser):
    """Opens tabs that share one browser profile.

    A script error, a call to another origin or a breach of the content security policy fails a test.
    """
    faults = []

    def check_policy(message):
        if "Content Security Policy" in message.text:
            faults.append(message.text)

    def check_origin(request):
        is_local_data = request.url.startswith(("data:", "blob:"))
        if is_local_data or request.is_navigation_request():
            return
        if request.url.split("/")[:3] != request.frame.url.split("/")[:3]:
            faults.append(f"a request to {request.url}")

    with browser.new_context(permissions=["clipboard-read", "clipboard-write"], locale="en-US") as context:
        context.set_default_timeout(60_000)
        context.on("weberror", lambda event: faults.append(event.error.stack or event.error.message))
        context.on("request", check_origin)
        context.on("console", check_policy)
        yield context.new_page
    assert not faults


@pytest.fixture
def page(new_tab):
    return new_tab()


@pytest.fixture(scope="module")
def server(standin):
    """Its every reply is `chatting.ANSWER`. A module that needs another model has a fixture of its own."""
    from tests.page.chatting import SCRIPT
    from tests.page.support import PageServer

    with PageServer(standin(script=SCRIPT)) as server:
        yield server


@pytest.fixture
def serve():
    """`serve(model, *flags)` starts a `PageServer` for this test. For a module's, use the class itself."""
    from tests.page.support import PageServer

    with ExitStack() as servers:
        yield lambda *arguments, **options: servers.enter_context(PageServer(*arguments, **options))
