// The header's light, and its words on the server and the chosen model.
import { byId, setText } from "./dom.js";
import { chosenModel, stageOf } from "./models.js";
import { server } from "./server.js";

const OBSTACLES = {
  connecting: "Connecting…",
  loading: "The model is loading…",
  refused: "This address is not in the server's allowed_hosts",
  away: "Reconnecting…",
  silent: "The server is not answering",
  stopping: "The server is stopping",
  failed: "The server has failed",
};
const line = byId("connection");

// The light (good, busy or bad) and the words.
function describe() {
  const { status, state, refusedKey } = server;
  if (status === "locked") return ["bad", refusedKey ? "Wrong API key: change it in Settings" : "Needs the API key, in Settings"];
  if (status in OBSTACLES) return [["connecting", "loading", "stopping"].includes(status) ? "busy" : "bad", OBSTACLES[status]];
  if (state.status === "recovering") return ["busy", "The server is recovering its device…"];

  const { name } = chosenModel();
  const hasPicker = server.models.length > 1; // which shows the name
  switch (stageOf(name)) {
    case "loaded":
      return ["good", hasPicker ? "Ready" : name];
    case "loading":
      return ["busy", `Loading ${name}…`];
    case "waiting":
      return ["busy", `${name} waits for its turn…`];
    case "failed":
      return ["bad", `${name} could not be loaded: ${state.load_errors[name]}`];
    default:
      return ["good", `${name} loads with the next message`];
  }
}

function show() {
  const [light, words] = describe();
  const { device, kernels } = server.health;
  setText(line, words);
  line.className = server.status;
  line.dataset.light = light;
  line.title = server.status === "ready" && device ? `${device}, ${kernels} kernels` : "";
}

for (const event of ["status", "state", "key-refused"]) server.addEventListener(event, show);
byId("model").addEventListener("change", show);
