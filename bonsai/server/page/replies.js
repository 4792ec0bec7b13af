// The replies under way. The tab that asked for one stores it as it grows, and tells the other tabs that it is alive.
import { checkedEnding } from "./chat-file.js";
import { chats } from "./chats.js";
import { server } from "./server.js";

const SAVE_EVERY_MS = 50;

// It tells of "change" events.
class Replies extends EventTarget {
  #own = new Map(); // by chat: { id, frame, request, isStopped }
  #others = new Map(); // by reply: its latest frame
  #otherTabs = new BroadcastChannel("bonsai.replies");

  constructor() {
    super();
    this.#otherTabs.onmessage = ({ data }) => this.#hear(data);
    chats.addEventListener("change", ({ detail: chatId }) => chats.get(chatId) || this.stop(chatId));
    addEventListener("pagehide", () => this.#own.forEach(({ id }) => this.#otherTabs.postMessage({ id })));
    addEventListener("visibilitychange", () => document.hidden || this.#callRoll());
    this.#callRoll();
  }

  isWriting(chatId) {
    return this.#own.has(chatId);
  }

  // The latest frame of a reply that is under way, in any tab.
  frameOf(chatId, id) {
    const own = this.#own.get(chatId);
    return own?.id === id ? own.frame : this.#others.get(id);
  }

  stop(chatId) {
    const own = this.#own.get(chatId);
    if (!own) return;
    own.isStopped = true;
    own.request?.cancel();
  }

  // Stores `change`, whose last message is an empty reply, and then has the server write that reply.
  // Resolves to the reply as it ended, or to undefined if the chat was deleted before it began.
  async write(chatId, change, fields) {
    const reply = change.messages.at(-1);
    const own = { id: reply.id, frame: { type: "sending" } };
    this.#own.set(chatId, own);
    this.#tell(own);
    const ended = (await chats.change(chatId, change)) ? await this.#stream(chatId, own, { ...reply }, fields) : undefined;
    this.#own.delete(chatId);
    this.#tell({ id: own.id });
    return ended;
  }

  // Frames that come during a write go into the next one, so a slow disk delays the text but builds no backlog.
  async #stream(chatId, own, reply, fields) {
    const ending = Promise.withResolvers();
    let news = Promise.withResolvers();
    own.request = server.generate(fields, (frame) => {
      if (frame.type === "token") reply[frame.channel] += frame.text;
      if (frame.type === "done") reply.done = checkedEnding(frame);
      if (frame.type === "error") Object.assign(reply, { error: frame.message, errorCode: frame.code });
      if (reply.done || reply.error) ending.resolve();
      else own.frame = frame;
      news.resolve();
    });
    if (own.isStopped) own.request.cancel();
    for (;;) {
      await news.promise;
      news = Promise.withResolvers();
      const pause = new Promise((resolve) => setTimeout(resolve, SAVE_EVERY_MS));
      const saved = { ...reply };
      await chats.change(chatId, { messages: [saved] });
      if (saved.done || saved.error) return saved;
      this.#tell(own);
      await Promise.race([pause, ending.promise]);
    }
  }

  // With no `frame`, the reply has ended.
  #tell({ id, frame }) {
    this.#otherTabs.postMessage({ id, frame });
    this.dispatchEvent(new Event("change"));
  }

  #hear({ isRollCall, id, frame }) {
    if (isRollCall) return this.#own.forEach((own) => this.#tell(own));
    if (frame) this.#others.set(id, frame);
    else this.#others.delete(id);
    this.dispatchEvent(new Event("change"));
  }

  // A tab that crashed has said no goodbye. Web Locks would show that, but a page on plain HTTP has none.
  #callRoll() {
    this.#others.clear();
    this.#otherTabs.postMessage({ isRollCall: true });
    this.dispatchEvent(new Event("change"));
  }
}

export const replies = new Replies();
