// The scheduler's panel: it says whether the view is live, and feeds the lanes, the gauges and the demo.
import { runDemo } from "./demo.js";
import { byId, setText } from "./dom.js";
import { drawGauges } from "./gauges.js";
import { drawLanes } from "./lane-view.js";
import { Lanes } from "./lanes.js";
import { server } from "./server.js";
import "./sharing.js";
import { save } from "./store.js";

const REDRAW_MS = 100;
// By status. With any other, the server's entries keep coming.
const NOT_LIVE = {
  connecting: "Not live: connecting to the server.",
  loading: "Not live: the server is starting, and loading its model.",
  locked: "Not live: the server needs its API key, in Settings.",
  refused: "Not live: the server refuses this address.",
  failed: "Not live: the server has failed, and must be started again.",
  silent: "Not live: the server is not answering. It may be frozen, or out of reach.",
  away: "Not live: the server has gone. The page keeps trying to reconnect.",
};
let lanes = new Lanes();
let redraw, demo;

function warning() {
  const { status, state } = server;
  if (status in NOT_LIVE) {
    const cause = status === "failed" && `The cause: ${server.failure}.`;
    return [NOT_LIVE[status], cause, state && "This is what it last reported."].filter(Boolean).join(" ");
  }
  if (status === "stopping") return "The server is stopping. It takes no new requests, and gives those below a while to finish.";
  if (state.status === "recovering") return `The server lost its device, and is loading the model again: ${state.cause}.`;
  return "";
}

function showStatus() {
  setText(byId("liveness"), warning());
  byId("scheduler").classList.toggle("stale", server.status in NOT_LIVE);
}

function draw() {
  if (!server.state) return;
  drawLanes(lanes);
  drawGauges(server.state);
}

function redrawSoon() {
  redraw ??= setTimeout(() => {
    redraw = undefined;
    draw();
  }, REDRAW_MS);
}

// A shut panel is not drawn, and a server that has gone sends nothing that would renew it.
export function showScheduler(shown) {
  byId("toggle-scheduler").ariaExpanded = shown;
  byId("scheduler").hidden = !shown;
  save("scheduler", shown);
  if (!shown) return;
  if (!server.isWatching) lanes.clearEnded(); // the states alone did not say how they ended
  server.watch();
  draw();
}

server.addEventListener("status", showStatus);
server.addEventListener("state", showStatus);
server.addEventListener("timeline", ({ detail: entry }) => {
  lanes.take(entry);
  if (!byId("scheduler").hidden) redrawSoon();
});
// A server that has restarted numbers its requests and its time afresh.
server.addEventListener("connected", () => (lanes = new Lanes()));
showStatus();

byId("demo").onclick = async ({ target }) => {
  const tell = (text) => setText(byId("demo-story"), text);
  if (demo) return demo.abort();
  if (server.status !== "ready") return tell("The server takes no requests now.");
  const label = target.textContent;
  target.textContent = "Stop the demo";
  demo = new AbortController();
  lanes.clearEnded();
  await runDemo(tell, demo.signal);
  target.textContent = label;
  demo = undefined;
};
