// The scheduler's panel: lanes, gauges, the demo and the sharing settings.
import { runDemo } from "./demo.js";
import { bar, byId, count, element } from "./dom.js";
import { clearLanes, drawLanes, takeEntry } from "./lanes.js";
import { server } from "./server.js";

const REDRAW_MS = 100;
const form = byId("sharing");
let state, redraw, edited;

const size = (bytes) => (bytes < 1e9 ? `${count(bytes / 1e6)} MB` : `${(bytes / 1e9).toFixed(1)} GB`);
const gauge = (name, text, ...amounts) => element("div", {}, element("b", {}, name), element("span", {}, text), bar(...amounts));

function showState() {
  const { slots, slots_used, parked, waiting, kv_tokens, kv_tokens_used, kv_tokens_cached, cache, sharing } = state;
  const stored = (name, { blocks, checkpoints }) => {
    const [bytes, budget] = ["bytes", "budget_bytes"].map((key) => blocks[key] + checkpoints[key]);
    return budget ? [gauge(name, `${size(bytes)} of ${size(budget)}`, budget, ["cached", bytes])] : [];
  };
  const pages = `${count(kv_tokens_used)} in use, ${count(kv_tokens_cached)} cached, of ${count(kv_tokens)}`;
  const reuse = `${count(cache.cached_tokens)} of ${count(cache.prompt_tokens)}`;
  byId("gauges").replaceChildren(
    gauge("Slots", `${slots_used - parked} of ${slots} in use, ${parked} parked, ${waiting} waiting`, slots, ["decode", slots_used - parked]),
    gauge("KV tokens", pages, kv_tokens, ["decode", kv_tokens_used], ["cached", kv_tokens_cached]),
    ...stored("Cache in RAM", cache.host),
    ...stored("Cache on disk", cache.disk),
    gauge("Prompt tokens reused", reuse, cache.prompt_tokens, ["cached", cache.cached_tokens]),
  );
  if (!edited && !form.contains(document.activeElement)) {
    for (const [name, value] of Object.entries(sharing)) form.elements[name].value = Math.max(value, 0);
  }
}

server.addEventListener("timeline", ({ detail: entry }) => {
  takeEntry(entry);
  if (entry.event === "state") {
    state = entry;
    showState();
  }
  redraw ??= setTimeout(() => {
    redraw = undefined;
    drawLanes();
  }, REDRAW_MS);
});
// A server that has restarted numbers its requests and its time afresh.
server.addEventListener("status", () => server.status === "ready" && clearLanes({ all: true }));

let demo;
byId("demo").onclick = async ({ target }) => {
  const tell = (text) => (byId("demo-story").textContent = text);
  if (demo) return demo.abort();
  if (!state || server.status !== "ready") return tell("The server is not connected.");
  const label = target.textContent;
  target.textContent = "Stop the demo";
  demo = new AbortController();
  clearLanes({ all: false });
  await runDemo(state, tell, demo.signal);
  if (demo.signal.aborted) tell("The demo was stopped.");
  target.textContent = label;
  demo = undefined;
};

form.oninput = () => (edited = true);
form.onsubmit = async (event) => {
  event.preventDefault();
  const values = Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, Number(value)]));
  const reply = await server.fetch("sharing", { method: "PATCH", body: JSON.stringify(values) }).then(
    (response) => response.json(),
  ).catch(() => ({ error: { message: "the server is not connected" } }));
  edited = false;
  byId("sharing-result").textContent = reply.error ? `Not changed: ${reply.error.message}.` : "Applied, until the server restarts.";
};
