"""The lanes and gauges under load, and the demo."""

import re
from collections import Counter

import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from tests.page.live_support import OPEN_LANES, load_test, numbers_in, open_panel
from tests.page.support import PageServer

# The first state may have been on its way already. The second has been drawn by the time of the third.
READ_FRESH_PANEL = """async () => {
  const { server } = await import("./static/server.js");
  for (let states = 0; states < 3; states++) {
    await new Promise((resolve) => server.addEventListener("state", resolve, { once: true }));
  }
  const rows = [...document.querySelectorAll("#gauges > div")];
  return {
    gauges: Object.fromEntries(rows.map((row) => [row.children[0].textContent, row.children[1].textContent])),
    phases: [...document.querySelectorAll("#lanes li")].map((lane) => lane.dataset.phase),
  };
}"""
RECORD_TIMELINE = """async () => {
  const { server } = await import("./static/server.js");
  window.entries = [];
  server.addEventListener("timeline", ({ detail }) => entries.push(detail));
}"""
# Replays the recorded entries, less a seeded share of them, and returns the lanes' faults.
REPLAY_WITH_LOSSES = """async ({ seed, lostShare }) => {
  const { Lanes } = await import("./static/lanes.js");
  const chance = () => (seed = (seed * 48271) % 2147483647) / 2147483647;
  const lanes = new Lanes();
  const ended = new Set();
  const faults = [];
  for (const entry of entries) {
    if (entry.event !== "state" && chance() < lostShare) continue;
    lanes.take(entry);
    for (const lane of lanes.list()) {
      if (!lane.isOpen) ended.add(lane.request);
      else if (ended.has(lane.request)) faults.push(`${lane.request} came back`);
    }
    if (entry.event !== "state") continue;
    const told = (requests) => requests.map(({ request, phase }) => `${request} ${phase}`).sort().join();
    const shown = told(lanes.list().filter((lane) => lane.isOpen));
    if (shown !== told(entry.open_requests)) faults.push(`${shown} for ${told(entry.open_requests)}`);
  }
  return faults;
}"""
SPAN_OF = """async (stays) => {
  const { Lanes } = await import("./static/lanes.js");
  const lanes = new Lanes();
  for (const [request, [start, end]] of stays.entries()) {
    lanes.take({ event: "queued", request, at_ms: start });
    lanes.take({ event: "ended", request, at_ms: end });
  }
  return Object.values(lanes.span());
}"""


@pytest.fixture(scope="module")
def slow_server():
    """The starter's long replies outlast a test."""
    with PageServer("starter", "--slots", 3, "--context", 8192) as server:
        yield server


def metrics_of(server):
    totals = Counter()
    for family in text_string_to_metric_families(server.ask("GET", "/metrics").text):
        for sample in family.samples:
            totals[sample.name.removeprefix("bonsai_")] += sample.value
    return totals


def check_against_metrics(page, server):
    """Reads the panel between two scrapes, until no request has come, started or ended between them."""
    steady = ("requests_running", "requests_waiting", "requests_total", "slots_used", "cache_misses_total")
    for _ in range(30):
        before, panel, after = metrics_of(server), page.evaluate(READ_FRESH_PANEL), metrics_of(server)
        if all(before[name] == after[name] for name in steady):
            break
    else:
        pytest.fail("the server never held still")

    phases = Counter(panel["phases"])
    gauges = {name: numbers_in(text) for name, text in panel["gauges"].items()}
    load = [after["requests_running"], after["requests_waiting"]]
    assert [phases["reading"] + phases["decoding"] + phases["parked"], phases["waiting"]] == load
    assert gauges["Requests"] == load
    used, places, slots, *_ = gauges["Slots"]
    assert (used, slots) == (after["slots_used"], after["slots"]) and used <= places
    in_use, _, capacity = gauges["KV tokens"]
    assert before["kv_tokens_used"] <= in_use <= after["kv_tokens_used"] and capacity == after["kv_tokens"]
    reuse = [after["cache_cached_tokens_total"], after["cache_prompt_tokens_total"]]
    assert gauges["Prompt tokens reused"] == reuse
    return load


def test_lanes_and_gauges_agree_with_the_metrics_under_load_and_after_a_reload(page, slow_server):
    open_panel(page, slow_server.url)
    with load_test(slow_server, "burst", clients=12, reply_tokens=8000):
        expect(page.locator(OPEN_LANES)).to_have_count(12)
        expect(page.locator("#lanes [data-phase=decoding]")).to_have_count(3)
        assert check_against_metrics(page, slow_server) == [3, 9]
        open_panel(page, slow_server.url)
        assert check_against_metrics(page, slow_server) == [3, 9]
        expect(page.locator("#time-span")).to_contain_text("12 open, 0 ended")
        expect(page.locator("#lanes [data-phase=waiting] .amounts")).to_have_text(["16 tokens in"] * 9)
    expect(page.locator("#lanes .state")).to_have_text(["stopped by its client"] * 12)
    assert check_against_metrics(page, slow_server) == [0, 0]


def test_lanes_stay_true_on_a_busy_server_whatever_entries_are_lost(page, serve, standin):
    server = serve(standin(), "--slots", 3)
    open_panel(page, server.url)
    page.evaluate(RECORD_TIMELINE)
    with load_test(server, "chat", clients=60, concurrency=12, reply_tokens=60) as process:
        while process.poll() is None:
            used, places, *_ = numbers_in(page.evaluate(READ_FRESH_PANEL)["gauges"]["Slots"])
            assert used <= places == 5
        assert process.returncode == 0
    assert check_against_metrics(page, server) == [0, 0]
    expect(page.locator("#lanes .state")).to_have_text(["done"] * 20)
    assert page.evaluate("entries.some((entry) => entry.running && entry.waiting)")
    for seed, lost_share in enumerate((0, 0.1, 0.5, 0.9, 1), 1):
        assert page.evaluate(REPLAY_WITH_LOSSES, {"seed": seed, "lostShare": lost_share}) == []


def test_a_request_that_is_refused_before_it_is_queued_has_a_lane(page, slow_server):
    open_panel(page, slow_server.url)
    slow_server.ask("POST", "/v1/completions", json={"prompt": [-1]})
    slow_server.ask("POST", "/v1/completions", json={"prompt": [5], "max_tokens": 1})
    expect(page.locator("#lanes .state")).to_have_text(["done", "failed (bad request)"])
    expect(page.locator("#lanes .amounts").first).to_contain_text("1 token in, 1 out")


def test_the_strips_span_the_time_since_the_last_lull_and_a_minute_at_most(page, slow_server):
    open_panel(page, slow_server.url)
    assert page.evaluate(SPAN_OF, [[0, 500], [1500, 3000]]) == [0, 3000]
    assert page.evaluate(SPAN_OF, [[0, 500], [9000, 9500]]) == [9000, 9500]
    assert page.evaluate(SPAN_OF, [[0, 9000], [100, 200], [8000, 9500]]) == [0, 9500]
    assert page.evaluate(SPAN_OF, [[0, 90_000]]) == [30_000, 90_000]


def test_only_a_count_of_one_is_singular(page, slow_server):
    open_panel(page, slow_server.url)
    words = page.evaluate("""async () => {
      const { plural } = await import("./static/dom.js");
      return [0, 1, 1.2, 2, 1001].map((number) => plural(number, "token"));
    }""")
    assert words == ["0 tokens", "1 token", "1 token", "2 tokens", "1,001 tokens"]


def starts(lane, kind):
    path = lane.locator(f"path.{kind}").get_attribute("d")
    return [float(start) for start in re.findall(r"M(\S+)", path)]


def test_the_demo_shows_an_overtaking_and_can_be_stopped(page, slow_server):
    open_panel(page, slow_server.url)
    page.get_by_role("button", name="Run the overtaking demo").click()
    story = page.locator("#demo-story")
    expect(story).to_contain_text(re.compile("The short question overtook.* until the demo stopped it"))
    expect(page.locator("#lanes .state")).to_have_text(["stopped by this page", "done", "done"])
    expect(page.locator("#lanes b")).to_have_text(["stream", "long prompt", "short question"])
    stream, long, short = page.locator("#lanes li").all()
    expect(stream).to_contain_text(f"4 tokens in, {numbers_in(story.inner_text())[-1]:,} out")
    assert starts(long, "yielded") and starts(stream, "ride")
    assert starts(long, "read")[0] < starts(short, "read")[0] < starts(long, "read")[-1]

    page.get_by_role("button", name="Run the overtaking demo").click()
    page.get_by_role("button", name="Stop the demo").click()
    expect(story).to_have_text("The demo was stopped.")
    expect(page.locator(OPEN_LANES)).to_have_count(0)


def test_the_demo_says_when_nothing_overtook(page, serve, standin, monkeypatch):
    monkeypatch.setenv("BONSAI_GIVE_WAY_RATIO", "0")
    open_panel(page, serve(standin()).url)
    page.get_by_role("button", name="Run the overtaking demo").click()
    expect(page.locator("#demo-story")).to_contain_text("The short question did not overtake")
    assert not starts(page.locator("#lanes li", has_text="long prompt"), "yielded")
