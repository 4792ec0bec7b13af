"""What the page says of a server that is not ready or not well, and of its models."""

import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.page.live_support import OPEN_LANES, load_test, numbers_in, open_panel
from tests.page.support import ask, visit, wait_until_connected

KEY = "s3same/(=)%41"
CHOSEN_MODEL = 'import("./static/models.js").then(({ chosenModel }) => chosenModel())'
UNTIL_SOME_WAIT = """async () => {
  const { server } = await import("./static/server.js");
  while (!server.state.waiting) await new Promise((resolve) => server.addEventListener("state", resolve));
}"""


def expect_status(page, words, *, light):
    expect(page.locator("#connection")).to_contain_text(words)
    expect(page.locator("#connection")).to_have_attribute("data-light", light)


def expect_live(page):
    wait_until_connected(page)
    expect(page.locator("#connection")).to_have_attribute("data-light", "good")
    expect(page.locator("#liveness")).to_be_hidden()
    expect(page.locator("#scheduler")).not_to_have_class("stale")


def test_a_killed_server_is_not_live_and_its_successor_starts_afresh(page, serve, standin):
    server = serve(standin())
    open_panel(page, server.url)
    expect_live(page)
    with load_test(server, "burst", clients=40, reply_tokens=2000):
        expect(page.locator("#lanes [data-phase=decoding]").first).to_be_visible()
        server.kill()
    expect_status(page, "Reconnecting", light="bad")
    expect(page.locator("#liveness")).to_contain_text("Not live: the server has gone")
    expect(page.locator("#scheduler")).to_have_class("stale")
    server.start()
    expect_live(page)
    expect(page.locator("#lanes li")).to_have_count(0)


def test_a_frozen_server_is_noticed_with_the_panel_shut_and_its_socket_is_kept(page, serve, standin):
    server = serve(standin())
    sockets = []
    page.on("websocket", lambda socket: sockets.append(socket))
    page.clock.install()
    visit(page, server.url)
    server.process.send_signal(signal.SIGSTOP)
    expect_status(page, "not answering", light="bad")
    page.get_by_role("button", name="Scheduler").click()
    expect(page.locator("#liveness")).to_contain_text("Not live: the server is not answering")
    server.process.send_signal(signal.SIGCONT)
    expect_live(page)
    assert len(sockets) == 1

    # A socket that stays silent may be dead, so in the end it is replaced.
    server.process.send_signal(signal.SIGSTOP)
    expect_status(page, "not answering", light="bad")
    page.clock.run_for(30_000)
    expect_status(page, "not answering", light="bad")
    server.process.send_signal(signal.SIGCONT)
    expect_live(page)
    assert len(sockets) == 2


def test_a_draining_server_says_so_and_its_lanes_go_on_even_after_a_reload(page, serve, standin, monkeypatch):
    monkeypatch.setenv("BONSAI_DRAIN_MS", "200000")
    server = serve(standin(), "--slots", 1)
    open_panel(page, server.url)
    with load_test(server, "burst", clients=40, reply_tokens=2000):
        expect(page.locator(OPEN_LANES).nth(30)).to_be_attached()
        server.process.terminate()
        expect_status(page, "The server is stopping", light="busy")
        page.reload()
        expect_status(page, "The server is stopping", light="busy")
        expect(page.locator("#liveness")).to_contain_text("It takes no new requests")
        expect(page.locator("#lanes [data-phase=decoding]")).to_have_count(1)
    expect(page.locator("#liveness")).to_contain_text("the server has gone")


def test_a_panel_that_is_opened_after_the_server_has_gone_shows_its_last_report(page, serve, standin):
    server = serve(standin(), "--slots", 1)
    visit(page, server.url)
    with load_test(server, "burst", clients=40, reply_tokens=2000):
        page.evaluate(UNTIL_SOME_WAIT)
        server.kill()
    expect_status(page, "Reconnecting", light="bad")
    page.get_by_role("button", name="Scheduler").click()
    expect(page.locator("#liveness")).to_contain_text("This is what it last reported")
    running, waiting = numbers_in(page.locator("#gauges > div").first.inner_text())
    assert waiting
    expect(page.locator("#lanes li")).to_have_count(running + waiting)


@pytest.fixture
def faulty_server(serve, standin, tmp_path):
    """A file in `tmp_path` causes the fault of its name."""
    return serve(standin(), program=(sys.executable, "-m", "tools.trials.faulty", tmp_path))


def test_a_server_that_is_still_starting_says_so_and_typed_text_stays(page, faulty_server, tmp_path):
    open_panel(page, faulty_server.url)
    faulty_server.kill()
    (tmp_path / "load_hang").touch()
    with faulty_server.starting():
        expect_status(page, "The model is loading", light="busy")
        page.reload()
        expect_status(page, "The model is loading", light="busy")
        expect(page.locator("#liveness")).to_have_text(
            "Not live: the server is starting, and loading its model."
        )
        ask(page, "Too early")
        expect(page.locator("#notice")).to_contain_text("Your text stays here")
    for unused_fault in tmp_path.glob("*_hang"):  # if the server was killed before it came to its load
        unused_fault.unlink()
    faulty_server.start()
    expect_live(page)
    expect(page.locator("#draft")).to_have_value("Too early")


def lose_the_device(page, server, fault_folder, reload_fault):
    open_panel(page, server.url)
    for fault in (reload_fault, "error"):
        (fault_folder / fault).touch()
    ask(page, "First")


def test_a_server_that_is_recovering_its_device_says_so_and_takes_questions(page, faulty_server, tmp_path):
    lose_the_device(page, faulty_server, tmp_path, reload_fault="load_hang")
    expect_status(page, "recovering its device", light="busy")
    expect(page.locator(".assistant .failure")).to_contain_text("the device")
    page.reload()
    expect(page.locator("#liveness")).to_contain_text("lost its device, and is loading the model again")
    ask(page, "Second")
    expect(page.locator("#lanes .state")).to_have_text(["waiting"])


def test_a_failed_server_gives_its_cause_until_another_takes_its_place(page, faulty_server, tmp_path):
    lose_the_device(page, faulty_server, tmp_path, reload_fault="load_error")
    expect_status(page, "The server has failed", light="bad")
    with page.expect_event("requestfailed"):
        assert faulty_server.process.wait(60) == 1
    with page.expect_event("requestfailed"):  # so the page has dealt with the one before
        pass
    expect_status(page, "The server has failed", light="bad")
    expect(page.locator("#liveness")).to_contain_text(re.compile("Not live: .* could not be loaded again"))
    expect(page.locator("#scheduler")).to_have_class("stale")
    faulty_server.start()
    expect_live(page)


def test_each_fault_of_a_key_has_its_own_message(page, serve, standin):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(serve(standin(), "--api-key", KEY).url)
    field, fault = page.get_by_label("API key"), page.locator("#key-fault")

    def enter(key):
        expect(field).to_be_focused()
        field.fill(key)
        page.keyboard.press("Enter")

    expect(fault).to_contain_text("This server needs an API key")
    for key, words in [("wrong", "refused this key")] * 2 + [("sésame", "only ASCII"), ("a b", "no spaces")]:
        enter(key)
        expect(fault).to_contain_text(words)
    page.keyboard.press("Escape")
    expect_status(page, "Wrong API key: change it in Settings", light="bad")
    expect(page.locator("#connection")).to_be_in_viewport(ratio=1)
    assert page.locator("#connection").evaluate("(line) => line.scrollWidth <= line.clientWidth")

    page.get_by_role("button", name="Settings").click()
    field.focus()
    enter(f" {KEY} ")
    wait_until_connected(page)
    # The open socket needs no key, but the next one would.
    page.get_by_role("button", name="Settings").click()
    expect(fault).to_be_hidden()
    field.focus()
    enter("spoilt")
    expect(fault).to_contain_text("refused this key")


@pytest.fixture
def models(standin, tmp_path):
    """Each says its own name."""

    def model(name):
        script = (b"</think>", name.title().encode())
        return Path(shutil.copy(standin(script=script), tmp_path / f"{name}.gguf"))

    return [model(name) for name in ("oak", "elm", "ash")]


def test_the_picker_loads_a_model_and_shows_waiting_loading_and_failure(new_tab, serve, models):
    oak, elm, ash = models
    server = serve(oak, "--slots", 1, "--models", f"{elm},{ash}")
    page, other = new_tab(), new_tab()
    page.set_viewport_size({"width": 360, "height": 700})
    visit(page, server.url)
    open_panel(other, server.url)
    picker = page.get_by_label("Model", exact=True)
    expect(picker.locator("option")).to_have_text(["oak (loaded)", "elm", "ash"])

    with load_test(server, "burst", clients=40, reply_tokens=2000):
        expect(other.locator(OPEN_LANES).nth(30)).to_be_attached()
        shown_at_once = picker.evaluate("""(picker) => {
          picker.value = "elm";
          picker.dispatchEvent(new Event("change"));
          return [picker.selectedOptions[0].text, document.getElementById("connection").textContent];
        }""")
        assert shown_at_once == ["elm (loading…)", "Loading elm…"]
        expect_status(page, "elm waits for its turn", light="busy")
    expect_status(page, "Ready", light="good")
    expect(other.locator("#model option")).to_have_text(["oak", "elm (loaded)", "ash"])
    other.get_by_role("button", name="Scheduler").click()  # or on a phone, it would cover the chat
    page.reload()
    expect(picker).to_have_value("elm")
    assert page.evaluate(CHOSEN_MODEL) == {"name": "elm", "context": 2048, "sees": False}
    ask(page, "Which tree?")
    expect(page.locator(".content")).to_have_text("Elm")

    weights = ash.read_bytes()
    ash.write_bytes(weights[:1000])
    picker.select_option("ash")
    expect_status(page, re.compile("ash could not be loaded: .*ash.gguf"), light="bad")
    expect(picker.locator("option").last).to_have_text("ash (failed to load)")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    oak.unlink()
    picker.select_option("oak")
    expect_status(page, "oak could not be loaded: its file has gone", light="bad")
    ash.write_bytes(weights)
    picker.select_option("ash")
    expect_status(page, "Ready", light="good")
