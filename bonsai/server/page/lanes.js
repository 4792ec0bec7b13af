// What each request has done, as marks in time. It has no DOM: lane-view.js draws it.
//
// Each `state` entry lists the server's unfinished requests, and that list decides which lanes are open.
// The entries between two states add the detail. A watcher that falls behind misses some of those.

const LONGEST_VIEW_MS = 60000;
const MOST_ENDED = 20;
const LULL_MS = 2000; // after so long with no request, the view starts afresh
const JOINED_WITHIN_MS = 5; // steps that are closer make one mark
const IDLE_MARKS = { waiting: "queued", parked: "yielded" }; // by phase

class Lane {
  phase; // waiting, reading, decoding or parked; and then ended
  outcome; // undefined if the end was missed
  marks = []; // {kind, start, end}, oldest first
  cached = 0;
  read = 0;
  total = 0;
  tokens = 0;
  #idleMark; // it grows until the request's next step
  #pieceHasEnded = false;

  constructor(request, start) {
    this.request = request;
    this.start = start;
  }

  get isOpen() {
    return this.phase !== "ended";
  }

  enter(phase, at) {
    if (!this.isOpen || phase === this.phase) return;
    this.idleUntil(at);
    this.phase = phase;
    this.#idleMark = IDLE_MARKS[phase] && this.#add(IDLE_MARKS[phase], at, at);
  }

  // A step that was on the device when its request was cancelled is reported after the end.
  step(kind, start, end) {
    if (!this.isOpen) return;
    this.enter(kind === "read" ? "reading" : "decoding", start);
    const last = this.marks.at(-1);
    const follows = last?.kind === kind && !this.#pieceHasEnded && start - last.end < JOINED_WITHIN_MS;
    if (follows) last.end = end;
    else this.#add(kind, start, end);
    this.#pieceHasEnded = false;
  }

  endPiece() {
    this.#pieceHasEnded = true;
  }

  finish(at) {
    this.enter("ended", at);
    this.end ??= at;
  }

  idleUntil(at) {
    if (this.#idleMark) this.#idleMark.end = Math.max(at, this.#idleMark.start);
  }

  forgetBefore(at) {
    this.marks = this.marks.filter((mark) => mark.end >= at);
  }

  #add(kind, start, end) {
    this.marks.push({ kind, start, end });
    return this.marks.at(-1);
  }
}

export class Lanes {
  #lanes = new Map(); // by request number
  #now = 0; // on the server's clock, as are all times here

  // Those that hold a slot, then those that wait, and then those that have ended, the latest first.
  list() {
    const rank = (lane) => ({ waiting: 1, ended: 2 })[lane.phase] ?? 0;
    const before = (a, b) => rank(a) - rank(b) || (a.isOpen ? 0 : b.end - a.end) || a.request - b.request;
    return [...this.#lanes.values()].sort(before);
  }

  // The stretch of time to show, since the last lull. It stands still once every request has ended.
  span() {
    let from = -Infinity;
    let to = -Infinity;
    for (const lane of [...this.#lanes.values()].sort((a, b) => a.start - b.start)) {
      if (lane.start > to + LULL_MS) from = lane.start;
      to = Math.max(to, lane.end ?? this.#now);
    }
    return { from: Math.max(from, to - LONGEST_VIEW_MS), to };
  }

  clearEnded() {
    for (const lane of this.#lanes.values()) if (!lane.isOpen) this.#lanes.delete(lane.request);
  }

  take(entry) {
    const at = (this.#now = entry.at_ms);
    const began = at - (entry.ms ?? 0);
    const lane = this.#lanes.get(entry.request);
    const decode = (requests, kind) => requests.forEach((each) => this.#lanes.get(each)?.step(kind, began, at));
    switch (entry.event) {
      case "state":
        return this.#takeState(entry.open_requests, at);
      case "queued":
        return Object.assign(lane ?? this.#open(entry.request, at), { total: entry.total, ownId: entry.own_id });
      case "read":
        lane?.step("read", began, at);
        if (lane?.isOpen) Object.assign(lane, { cached: entry.cached, read: entry.read });
        return decode(entry.riders, "ride");
      case "decode":
        return decode(entry.requests, "decode");
      case "piece":
        return lane?.endPiece();
      case "yielded":
        return lane?.enter(entry.reason === "memory" ? "waiting" : "parked", at);
      case "first_token":
        return lane && (lane.firstTokenMs = entry.ms);
      case "ended":
        return Object.assign(lane ?? this.#open(entry.request, at), { outcome: entry.outcome, tokens: entry.tokens }).finish(at);
    }
  }

  // Brings the marks up to the present, and drops what has left the view.
  tidy() {
    const oldest = this.span().to - LONGEST_VIEW_MS;
    const ended = this.list().filter((lane) => !lane.isOpen);
    for (const [index, lane] of ended.entries()) {
      if (index >= MOST_ENDED || lane.end < oldest) this.#lanes.delete(lane.request);
    }
    for (const lane of this.#lanes.values()) {
      lane.idleUntil(this.#now);
      lane.forgetBefore(oldest);
    }
  }

  #open(request, at) {
    const lane = new Lane(request, at);
    lane.enter("waiting", at);
    this.#lanes.set(request, lane);
    return lane;
  }

  #takeState(requests, at) {
    for (const { request, phase, age_ms, own_id, cached, read, total, tokens } of requests) {
      // Of a request that began before we watched, all that is known is that one with no tokens has waited.
      const hasOnlyWaited = phase === "waiting" && !tokens;
      const lane = this.#lanes.get(request) ?? this.#open(request, hasOnlyWaited ? at - age_ms : at);
      Object.assign(lane, { ownId: own_id, cached, read, total, tokens }).enter(phase, at);
    }
    const open = new Set(requests.map(({ request }) => request));
    for (const lane of this.#lanes.values()) if (!open.has(lane.request)) lane.finish(at);
    this.tidy();
  }
}
