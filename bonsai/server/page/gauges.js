// The gauges, from a `state` entry. /metrics reads the same figures.
import { bar, byId, count, element } from "./dom.js";

const size = (bytes) => (bytes < 1e9 ? `${count(bytes / 1e6)} MB` : `${(bytes / 1e9).toFixed(1)} GB`);
const gauge = (name, text, ...amounts) => element("div", {}, element("b", {}, name), element("span", {}, text), bar(...amounts));

function requests({ running, waiting }) {
  const text = `${count(running)} running, ${count(waiting)} waiting`;
  return gauge("Requests", text, running + waiting, ["decode", running], ["queued", waiting]);
}

// A request that overtakes may take a parking slot, and keeps it to its end. So both kinds count.
function slots({ slots, parking, slots_used, parked, running, cache }) {
  const text = [
    `${slots_used} of ${slots + parking} in use${parking ? ` (${slots} + ${parking} for overtaking)` : ""}`,
    parked && `${parked} parked`,
    slots_used && !running && cache.read_ahead_pending && "reading ahead",
  ];
  return gauge("Slots", text.filter(Boolean).join(", "), slots + parking, ["decode", slots_used - parked], ["yielded", parked]);
}

function kvTokens({ kv_tokens, kv_tokens_used, kv_tokens_cached }) {
  const text = `${count(kv_tokens_used)} in use, ${count(kv_tokens_cached)} cached, of ${count(kv_tokens)}`;
  return gauge("KV tokens", text, kv_tokens, ["decode", kv_tokens_used], ["cached", kv_tokens_cached]);
}

function tier(name, { blocks, checkpoints }) {
  const bytes = blocks.bytes + checkpoints.bytes;
  const budget = blocks.budget_bytes + checkpoints.budget_bytes;
  return budget && gauge(name, `${size(bytes)} of ${size(budget)}`, budget, ["cached", bytes]);
}

function reuse({ cached_tokens, prompt_tokens }) {
  return gauge("Prompt tokens reused", `${count(cached_tokens)} of ${count(prompt_tokens)}`, prompt_tokens, ["cached", cached_tokens]);
}

export function drawGauges(state) {
  const { cache } = state;
  const tiers = [tier("Cache in RAM", cache.host), tier("Cache on disk", cache.disk)].filter(Boolean);
  byId("gauges").replaceChildren(requests(state), slots(state), kvTokens(state), ...tiers, reuse(cache));
}
