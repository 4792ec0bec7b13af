// The WebSocket, kept open. Its events are:
//   status       `status` has changed
//   state        twice a second: `state` is new
//   listing      `listing` and `health` are new
//   key-refused  the server has refused `refusedKey`
//   connected    a new socket is open
//   timeline     its `detail` is an entry of the timeline; before `watch()`, only a state
import { settings } from "./settings.js";

const LONGEST_PAUSE_MS = 3000;
const FETCH_WITHIN_MS = 5000;
// The server sends its state twice a second, so silence means that it is frozen or cut off.
const SILENT_AFTER_S = 3;
const GIVE_UP_AFTER_S = 20;
const CLOSED_AS_TOO_LARGE = 1009;
export const TOO_LARGE = "request_too_large"; // the code of that request's error

const apiKey = () => (settings.key ?? "").trim();
// A key with any other character is no server's, and cannot go into a header.
export const isWellFormedKey = (key) => /^[!-~]*$/.test(key);
// A subprotocol may hold only some characters.
const encoded = (text) => encodeURIComponent(text).replaceAll("(", "%28").replaceAll(")", "%29");

class Server extends EventTarget {
  // With a socket: ready, stopping or silent. Without: connecting, loading, locked, refused, failed, silent or away.
  status = "connecting";
  state; // the latest `state` entry
  health = {};
  failure; // why the server gave up. It exits soon after, and this stays until its successor answers.
  listing = []; // as /v1/models gives it, without aliases
  refusedKey;
  isWatching = false;
  #socket;
  #timer;
  #watchdog;
  #silentSeconds = 0;
  #pauseMs = 250;
  #attempt = 0;
  #nextId = 1;
  #requests = new Map(); // by id: { listen, size }

  // Their names, the default first.
  get models() {
    return this.listing.map((model) => model.id);
  }

  async connect() {
    const attempt = ++this.#attempt;
    clearTimeout(this.#timer);
    const key = apiKey();
    // A refused WebSocket does not say why, so we ask over HTTP first.
    const obstacle = await this.#fetchFacts();
    if (attempt !== this.#attempt) return;
    if (obstacle) return this.#tryLater(obstacle);

    const url = new URL("ws", location.href);
    url.protocol = url.protocol.replace("http", "ws");
    const socket = (this.#socket = new WebSocket(url, key ? ["bonsai", `key.${encoded(key)}`] : ["bonsai"]));
    socket.onopen = () => {
      this.#pauseMs = 250;
      this.dispatchEvent(new Event("connected"));
      this.#send({ type: "watch", events: this.isWatching });
    };
    socket.onmessage = ({ data }) => {
      this.#silentSeconds = 0;
      this.#receive(JSON.parse(data));
    };
    socket.onclose = ({ code }) => {
      if (code === CLOSED_AS_TOO_LARGE) this.#refuseLargest();
      this.#drop("away", "the connection was lost");
    };
    this.#silentSeconds = 0;
    this.#watchdog = setInterval(() => this.#countSilence(), 1000);
  }

  // For when the key may have changed. An open socket stays, but the next one would need the new key.
  retryNow() {
    if (this.#socket) this.#fetchFacts();
    else this.connect();
  }

  // `listen` gets the request's frames, the last of them `done` or `error`.
  generate(fields, listen, label = "chat") {
    const id = `${label} ${this.#nextId++}`;
    const request = { listen, size: 0 };
    this.#requests.set(id, request);
    if (this.status === "ready") request.size = this.#send({ ...fields, type: "generate", id });
    else queueMicrotask(() => this.#receive({ type: "error", id, message: "the server is not connected" }));
    return { cancel: () => this.#send({ type: "cancel", id }) };
  }

  // From now on, get every entry of the timeline, and not only the state.
  watch() {
    this.isWatching = true;
    this.#send({ type: "watch" });
  }

  async fetch(path, options = {}) {
    const headers = apiKey() ? { authorization: `Bearer ${apiKey()}` } : {};
    return fetch(path, { signal: AbortSignal.timeout(FETCH_WITHIN_MS), ...options, headers });
  }

  // Returns the status that stands in the way, if any.
  async #fetchFacts() {
    const key = apiKey();
    if (!isWellFormedKey(key)) return this.#refuse(key);
    try {
      const response = await this.fetch("v1/models");
      if (!response.ok) this.failure = undefined;
      if (response.status === 401) return this.#refuse(key);
      if (!response.ok) return { 403: "refused", 503: "loading" }[response.status] ?? "away";
      this.listing = (await response.json()).data.filter((model) => model.id === model.root);
      this.health = await (await this.fetch("health")).json();
    } catch (error) {
      if (this.failure) return "failed";
      return error.name === "TimeoutError" ? "silent" : "away";
    }
    this.failure = this.health.status === "failed" ? this.health.cause : undefined;
    if (this.failure) return "failed";
    this.dispatchEvent(new Event("listing"));
    return null;
  }

  #refuse(key) {
    this.refusedKey = key;
    const isReplaced = key !== apiKey(); // while the server was being asked
    if (!isReplaced) this.dispatchEvent(new Event("key-refused"));
    return "locked";
  }

  // Ticks are counted, not the clock's time: a page that was itself asleep has not yet read what came meanwhile.
  #countSilence() {
    this.#silentSeconds++;
    // After sleep or a change of network, a socket can look open and be dead.
    if (this.#silentSeconds > GIVE_UP_AFTER_S) this.#drop("silent", "the server did not answer");
    else if (this.#silentSeconds > SILENT_AFTER_S) this.#tell("silent");
  }

  // The server hangs up on a frame that is too large, so it cannot say whose that was.
  #refuseLargest() {
    const [id] = [...this.#requests.keys()].sort((a, b) => this.#requests.get(b).size - this.#requests.get(a).size);
    this.#receive({ type: "error", id, code: TOO_LARGE, message: "the chat is larger than the server takes" });
  }

  #drop(status, message) {
    clearInterval(this.#watchdog);
    this.#socket.onopen = this.#socket.onclose = this.#socket.onmessage = null;
    this.#socket.close();
    this.#socket = undefined;
    this.#tryLater(status);
    for (const id of this.#requests.keys()) this.#receive({ type: "error", id, message });
  }

  #tryLater(status) {
    this.#tell(status);
    this.#timer = setTimeout(() => this.connect(), this.#pauseMs);
    this.#pauseMs = Math.min(2 * this.#pauseMs, LONGEST_PAUSE_MS);
  }

  #tell(status) {
    if (status === this.status) return;
    this.status = status;
    this.dispatchEvent(new Event("status"));
  }

  // Returns the frame's length.
  #send(frame) {
    // Half of a surrogate pair is no JSON to the server, which then could not say whose request failed.
    const whole = (_, value) => (typeof value === "string" ? value.toWellFormed() : value);
    const text = JSON.stringify(frame, whole);
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(text);
    return text.length;
  }

  #receive(frame) {
    if (frame.type === "timeline") {
      this.dispatchEvent(new CustomEvent("timeline", { detail: frame }));
      if (frame.event === "state") this.#takeState(frame);
      return;
    }
    const request = this.#requests.get(frame.id);
    if (frame.type === "done" || frame.type === "error") this.#requests.delete(frame.id);
    request?.listen(frame);
  }

  #takeState(state) {
    const loadedModel = (each) => each?.model_state === "loaded" && each.model;
    // Only a load tells a model's context, and whether its projector fits.
    if (this.state && loadedModel(state) && loadedModel(state) !== loadedModel(this.state)) this.#fetchFacts();
    this.state = state;
    // A server that is recovering its device takes requests, and they wait. One that has failed is about to hang up.
    this.#tell(["ok", "recovering"].includes(state.status) ? "ready" : "stopping");
    this.dispatchEvent(new Event("state"));
  }
}

export const server = new Server();
