"""Copying and selecting in a reply while it streams."""

import json

import pytest
from playwright.sync_api import expect

from tests.page.support import PageServer, ask, visit

# Not localhost, so the browser treats the page as one on plain HTTP from another machine.
OTHER_MACHINE = "bonsai.test"
SCRIPT = (
    b"</think>",
    b"1. Run this:\n   ```sh\n   echo $a * <b>",
    b"\n   ls ~",
    b"\n   ```\n\n2. Then",
    b" rest.",
)


@pytest.fixture(scope="module")
def browser_flags():
    return [f"--host-resolver-rules=MAP {OTHER_MACHINE} 127.0.0.1", "--no-proxy-server"]


@pytest.fixture(scope="module")
def server(standin, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "config.yaml"
    config.write_text(f"allowed_hosts: [{OTHER_MACHINE}]")
    with PageServer(standin(script=SCRIPT), "--config", config) as server:
        yield server


def hold_tokens(page):
    """Holds back the server's frames from the first token on. Returns a function that lets one through."""
    held = []

    def connect(socket):
        def pass_or_hold(frame):
            kind = json.loads(frame)["type"]
            if kind in ("token", "done"):
                held.append(lambda: socket.send(frame))
            else:
                socket.send(frame)

        socket.connect_to_server().on_message(pass_or_hold)

    def release_until(text):
        for _ in range(1200):
            if text in page.locator("#messages").inner_text():
                return
            if held:
                held.pop(0)()
            page.wait_for_timeout(50)
        pytest.fail(f"{text!r} never came")

    page.route_web_socket("**/ws", connect)
    return release_until


def pasted(page):
    page.fill("#draft", "")
    page.keyboard.press("ControlOrMeta+v")
    return page.input_value("#draft")


@pytest.mark.parametrize("host", ["127.0.0.1", OTHER_MACHINE])
def test_a_click_on_copy_in_a_list_counts_though_text_arrives_during_it(page, server, host):
    release_until = hold_tokens(page)
    visit(page, server.url.replace("127.0.0.1", host))
    assert page.evaluate("isSecureContext") == (host != OTHER_MACHINE)
    ask(page, "How?")
    release_until("echo")
    button = page.locator("li code-block button")
    button.hover()
    page.mouse.down()
    release_until("Then")
    page.mouse.up()
    expect(button).to_be_focused()
    assert pasted(page) == "echo $a * <b>\nls ~"


def test_a_selection_in_a_growing_block_stays(page, server):
    release_until = hold_tokens(page)
    visit(page, server.url)
    ask(page, "How?")
    release_until("echo")
    page.locator("li .hljs-built_in").first.dblclick()
    release_until("rest.")
    expect(page.locator("li .hljs-built_in")).to_have_text(["echo", "ls"])
    page.keyboard.press("ControlOrMeta+c")
    assert pasted(page) == "echo"
