"""Copying and selecting in a reply while it streams."""

import pytest
from playwright.sync_api import expect

from tests.page.chatting import answers, hold_after, open_tab, release
from tests.page.support import PageServer, ask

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


def ask_and_hold_in_the_code(page):
    hold_after(page, 1)
    ask(page, "How?")
    expect(page.locator("li code")).to_have_text("echo $a * <b>")


def release_the_rest(page):
    release(page)
    expect(answers(page)).to_contain_text("Then rest.")


def pasted(page):
    page.fill("#draft", "")
    page.keyboard.press("ControlOrMeta+v")
    return page.input_value("#draft")


@pytest.mark.parametrize("host", ["127.0.0.1", OTHER_MACHINE])
def test_a_click_on_copy_in_a_list_counts_though_text_arrives_during_it(new_tab, server, host):
    page = open_tab(new_tab, server.url.replace("127.0.0.1", host))
    assert page.evaluate("isSecureContext") == (host != OTHER_MACHINE)
    ask_and_hold_in_the_code(page)
    button = page.locator("li code-block button")
    button.hover()
    page.mouse.down()
    release_the_rest(page)
    page.mouse.up()
    expect(button).to_be_focused()
    assert pasted(page) == "echo $a * <b>\nls ~"


def test_a_selection_in_a_growing_block_stays(new_tab, server):
    page = open_tab(new_tab, server.url)
    ask_and_hold_in_the_code(page)
    page.locator("li .hljs-built_in").first.dblclick()
    release_the_rest(page)
    expect(page.locator("li .hljs-built_in")).to_have_text(["echo", "ls"])
    page.keyboard.press("ControlOrMeta+c")
    assert pasted(page) == "echo"
