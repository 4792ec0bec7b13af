"""Reading the scheduler's panel, and putting the load test on a server."""

import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect

from tests.page.support import visit

OPEN_LANES = "#lanes li:not([data-phase=ended])"


def open_panel(page, url):
    visit(page, url)
    if page.locator("#scheduler").is_hidden():
        page.get_by_role("button", name="Scheduler").click()
    expect(page.locator("#gauges")).to_contain_text("Slots")


def numbers_in(text):
    return [int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", text)]


@contextmanager
def load_test(server, scenario, **flags):
    """Runs tools/loadtest.py beside the block. Leaving the block hangs up on the requests that are left."""
    command = [sys.executable, "-m", "tools.loadtest", server.url, "--scenario", scenario]
    for name, value in flags.items():
        command += [f"--{name.replace('_', '-')}", str(value)]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()
