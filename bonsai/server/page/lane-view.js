// Draws the lanes: a line of words and a strip of marks for each request.
import { byId, count, duration, element, plural, readingBar, setText } from "./dom.js";

const KINDS = ["queued", "yielded", "ride", "decode", "read"];
const PHASES = { waiting: "waiting", reading: "reading", decoding: "decoding", parked: "giving way" };
const OUTCOMES = {
  stop: "done",
  length: "done",
  tool_calls: "done",
  timeout: "timed out",
  stopping: "cut off by the server's stop",
};
const views = new WeakMap(); // by lane

function svg(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

function ending({ outcome, ownId }) {
  if (!outcome) return "ended";
  if (outcome === "cancelled") return ownId ? "stopped by this page" : "stopped by its client";
  return OUTCOMES[outcome] ?? `failed (${outcome.replaceAll("_", " ")})`;
}

function figuresOf(lane) {
  const prompt = `${plural(lane.total, "token")} in${lane.cached ? ` (${count(lane.cached)} cached)` : ""}`;
  // If the end was missed, so were the last tokens.
  const knowsTokens = lane.tokens && (lane.isOpen || lane.outcome);
  const sizes = [lane.total && prompt, knowsTokens && `${count(lane.tokens)} out`].filter(Boolean).join(", ");
  const wait = lane.firstTokenMs && `first token in ${duration(lane.firstTokenMs)}`;
  return [sizes, wait].filter(Boolean).join(" · ");
}

function laneView(lane) {
  const name = element("b");
  const state = element("span", { className: "state" });
  const figures = element("span", { className: "amounts" });
  const progress = element("span", { className: "progress-of-read" });
  const paths = KINDS.map((kind) => svg("path", { class: kind }));
  const picture = svg("svg", { preserveAspectRatio: "none", "aria-hidden": true });
  picture.append(...paths);
  const node = element("li", {}, element("div", {}, name, state, progress, figures), picture);
  node.dataset.request = lane.request;

  function draw({ from, to }) {
    node.dataset.phase = lane.phase;
    setText(name, lane.ownId?.replace(/ \d+$/, "") ?? `request ${lane.request}`);
    setText(state, lane.isOpen ? PHASES[lane.phase] : ending(lane));
    setText(figures, figuresOf(lane));
    progress.hidden = !["reading", "parked"].includes(lane.phase);
    if (!progress.hidden) progress.replaceChildren(readingBar(lane));
    picture.classList.toggle("past", lane.end < from);
    picture.setAttribute("viewBox", `0 0 ${Math.max(to - from, 1)} 1`);
    // Times count from the view's left edge, as SVG keeps too few digits for a server that has run for days.
    const box = ({ start, end }) => `M${(start - from).toFixed(1)} -1H${(end - from).toFixed(1)}v3H${(start - from).toFixed(1)}z`;
    KINDS.forEach((kind, index) => {
      paths[index].setAttribute("d", lane.marks.filter((mark) => mark.kind === kind).map(box).join(""));
    });
  }
  return { node, draw };
}

// It counts the lanes, as some may be scrolled out of sight.
function caption(lanes, { from, to }) {
  if (!lanes.length) return "No requests yet.";
  const open = lanes.filter((lane) => lane.isOpen).length;
  return `${count(open)} open, ${count(lanes.length - open)} ended. The strips span ${duration(to - from)}.`;
}

export function drawLanes(lanes) {
  lanes.tidy();
  const span = lanes.span();
  const listed = lanes.list();
  const nodes = listed.map((lane) => {
    if (!views.has(lane)) views.set(lane, laneView(lane));
    views.get(lane).draw(span);
    return views.get(lane).node;
  });
  const list = byId("lanes");
  const isUnchanged = nodes.length === list.children.length && nodes.every((node, index) => node === list.children[index]);
  if (!isUnchanged) list.replaceChildren(...nodes);
  setText(byId("time-span"), caption(listed, span));
}
