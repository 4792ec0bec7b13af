// A lane for each request, drawn from the timeline. Marks sit at their own times; only the view moves.
import { byId, count, duration, element, readingBar } from "./dom.js";

const MOST_ENDED = 8;
const LONGEST_VIEW_MS = 120000;
const lanes = new Map();
let origin, latest = 0;

const svg = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);

class Lane {
  #marks = [];
  #waiting; // a mark that grows until the request's next step
  #state = element("span", { className: "state" });
  #bar = element("span");
  #picture = svg("svg");

  constructor(name, start) {
    this.start = start;
    this.#picture.setAttribute("preserveAspectRatio", "none");
    const head = element("div", {}, element("b", {}, name), this.#state, this.#bar);
    this.node = byId("lanes").appendChild(element("li", {}, head, this.#picture));
  }

  wait(kind, at) {
    this.#stopWaiting(at);
    this.#waiting = this.#add(kind, at, at);
    this.say(kind === "queued" ? "queued" : "giving way");
  }

  step(kind, start, end) {
    this.#stopWaiting(start);
    const last = this.#marks.at(-1);
    const follows = last?.kind === kind && !last.closed && start - last.end < 5;
    if (follows) this.#stretch(last, end);
    else this.#add(kind, start, end);
  }

  endPiece() {
    if (this.#marks.length) this.#marks.at(-1).closed = true;
  }

  showRead(entry) {
    this.#bar.replaceChildren(readingBar(entry));
    this.size = `${count(entry.total)} tokens${entry.cached ? `, ${count(entry.cached)} cached` : ""}`;
    this.say("reading");
  }

  say(state) {
    if (this.end === undefined) this.#state.textContent = [this.size, state].filter(Boolean).join(" · ");
  }

  finish(outcome, at) {
    this.#stopWaiting(at);
    const ending = ["stop", "length", "tool_calls"].includes(outcome) ? "done" : outcome;
    this.say(this.firstToken ? `${ending}, first token in ${duration(this.firstToken)}` : ending);
    this.end = at;
  }

  draw(from, to) {
    if (this.#waiting) this.#stretch(this.#waiting, to);
    while (this.#marks.length && this.#marks[0].end < from) this.#marks.shift().node.remove();
    this.#picture.setAttribute("viewBox", `${from} 0 ${Math.max(to - from, 1)} 1`);
  }

  #stopWaiting(at) {
    if (this.#waiting) this.#stretch(this.#waiting, at);
    this.#waiting = undefined;
  }

  #add(kind, start, end) {
    const mark = { kind, start, node: this.#picture.appendChild(svg("rect")) };
    for (const [name, value] of Object.entries({ class: kind, x: start, y: -1, height: 3 })) mark.node.setAttribute(name, value);
    this.#marks.push(this.#stretch(mark, end));
    return mark;
  }

  #stretch(mark, end) {
    mark.node.setAttribute("width", Math.max(end - mark.start, 0));
    return Object.assign(mark, { end });
  }
}

export function takeEntry(entry) {
  // SVG keeps too few digits for a server that has run for days.
  const at = (latest = entry.at_ms - (origin ??= entry.at_ms));
  const began = at - (entry.ms ?? 0);
  const lane = (request = entry.request) => {
    const name = entry.own_id?.replace(/ \d+$/, "") ?? `request ${request}`;
    if (!lanes.has(request)) lanes.set(request, new Lane(name, began));
    return lanes.get(request);
  };
  const decode = (requests, kind) => {
    for (const each of requests.map(lane)) {
      each.step(kind, began, at);
      each.say("decoding");
    }
  };
  if (entry.event === "queued") lane().wait("queued", at);
  if (entry.event === "yielded") lane().wait("yielded", at);
  if (entry.event === "decode") decode(entry.requests, "decode");
  if (entry.event === "read") {
    lane().step("read", began, at);
    lane().showRead(entry);
    decode(entry.riders, "ride");
  }
  const known = lanes.get(entry.request);
  if (entry.event === "piece") known?.endPiece();
  if (entry.event === "first_token" && known) known.firstToken = entry.ms;
  if (entry.event === "ended") known?.finish(entry.outcome, at);
  // A watcher that falls behind misses entries, and with them perhaps an end.
  const idle = entry.event === "state" && !entry.running && !entry.waiting;
  if (idle) for (const each of lanes.values()) each.end ?? each.finish("ended", at);
}

export function drawLanes() {
  const ended = [...lanes].filter(([, lane]) => lane.end !== undefined);
  const to = ended.length < lanes.size ? latest : Math.max(...ended.map(([, lane]) => lane.end));
  ended.forEach(([request, lane], index) => {
    if (index < ended.length - MOST_ENDED || lane.end < to - LONGEST_VIEW_MS) drop(request);
  });
  if (!lanes.size) return;
  const from = Math.max(Math.min(...[...lanes.values()].map((lane) => lane.start)), to - LONGEST_VIEW_MS);
  for (const lane of lanes.values()) lane.draw(from, to);
  byId("time-span").textContent = `The lanes span ${duration(to - from)}.`;
}

function drop(request) {
  lanes.get(request).node.remove();
  lanes.delete(request);
}

export function clearLanes({ all }) {
  for (const [request, lane] of lanes) if (all || lane.end !== undefined) drop(request);
  if (!lanes.size) origin = undefined;
}
