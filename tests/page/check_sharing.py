"""The form for share, cap and floor, and numbers as people type them."""

import json
import random

import pytest
from playwright.sync_api import expect

from tests.page.live_support import open_panel
from tests.page.support import PageServer, visit

DEFAULTS = {"share": 0.5, "cap_ms": 0, "floor_ms": 0}
PARSE = """async ({ texts, rule }) => {
  const { parseNumber } = await import("./static/numbers.js");
  return texts.map((text) => {
    try {
      return parseNumber(text, { name: "It", ...rule });
    } catch (error) {
      return error.message;
    }
  });
}"""


@pytest.fixture(scope="module")
def running(standin):
    with PageServer(standin()) as server:
        yield server


@pytest.fixture
def server(running):
    running.ask("PATCH", "/sharing", json=DEFAULTS)
    return running


def field(page, name):
    return page.locator(f"#sharing [name={name}]")


def test_the_form_follows_others_and_sends_only_what_was_edited(page, server):
    sent = []
    page.on("request", lambda call: call.method == "PATCH" and sent.append(json.loads(call.post_data)))
    open_panel(page, server.url)
    for name in DEFAULTS:
        expect(field(page, name)).not_to_have_accessible_description("")
    field(page, "share").fill("0,7")
    field(page, "cap_ms").focus()
    server.ask("PATCH", "/sharing", json={"share": 2, "cap_ms": 300})
    expect(field(page, "cap_ms")).to_have_value("300")
    expect(field(page, "share")).to_have_value("0,7")

    page.keyboard.press("Enter")
    expect(page.locator("#sharing-result")).to_contain_text("Applied")
    expect(field(page, "share")).to_have_value("0.7")
    assert sent == [{"share": 0.7}]
    assert server.ask("GET", "/sharing").json() == {"share": 0.7, "cap_ms": 300, "floor_ms": 0}

    field(page, "share").fill("9")
    server.ask("PATCH", "/sharing", json={"share": 3})
    page.keyboard.press("Escape")
    expect(field(page, "share")).to_have_value("3")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("share", "101", "Share must be at most 100."),
        ("share", "half", "Share must be a number"),
        ("share", "", "Share needs a number."),
        ("floor_ms", "-1", "Floor must be at least 0."),
        ("cap_ms", "1,000", "Cap: 1,000 may mean 1000 or 1."),
    ],
)
def test_a_bad_value_is_explained_and_changes_nothing(page, server, name, text, message):
    open_panel(page, server.url)
    field(page, "floor_ms").fill("20")
    field(page, name).fill(text)
    page.get_by_role("button", name="Apply").click()
    expect(page.locator("#sharing-result")).to_contain_text(f"Not applied. {message}")
    expect(field(page, name)).to_be_focused()
    expect(field(page, name)).to_have_value(text)
    assert server.ask("GET", "/sharing").json() == DEFAULTS


def test_a_browser_behind_a_proxy_is_told_why_it_may_not(page, server):
    page.set_extra_http_headers({"via": "1.1 proxy"})
    open_panel(page, server.url)
    field(page, "share").fill("1")
    page.keyboard.press("Enter")
    expect(page.locator("#sharing-result")).to_contain_text("only a browser on its own machine")
    expect(field(page, "share")).to_have_value("1")


def test_a_typed_number_is_read_rightly_or_refused(page, server):
    visit(page, server.url)

    def parse(texts, **rule):
        return page.evaluate(PARSE, {"texts": texts, "rule": rule})

    full_width = "\uff10\uff0e\uff17"
    assert parse(["0,7", " .7 ", ",7", "+0.70", "7e-1", "0,700", full_width]) == [0.7] * 7
    assert parse(["", " ", "\u22125"]) == [None, None, -5]
    assert parse(["1.250"], max=100) == [1.25]
    assert parse(["2.5"], whole=True) == ["It must be a whole number."]
    unclear = ["1,000", "1.000", "1 000", "1,000.5", "0x10", "1e999", "Infinity", "5ms", "1..2", "-", "1_0"]
    assert all(isinstance(result, str) for result in parse(unclear))

    chance = random.Random(0)
    numbers = [round(chance.uniform(0, 10 ** chance.randint(0, 5)), chance.randint(0, 4)) for _ in range(500)]
    for point in ".,":
        results = parse([str(number).replace(".", point) for number in numbers])
        for number, result in zip(numbers, results, strict=True):
            may_be_thousands = 1 <= number < 1000 and len(str(number).partition(".")[2]) == 3
            assert "may mean" in result if may_be_thousands else result == number
