// The chat that is open in this tab, and what the user can do with it.
import { titleOf } from "./chat-file.js";
import { chats } from "./chats.js";
import { cutWithRoom, promptOf, wasRefused } from "./context.js";
import { byId, notify, randomId } from "./dom.js";
import { Drafts, editOf, NEW_CHAT } from "./drafts.js";
import { chosenModel } from "./models.js";
import { replies } from "./replies.js";
import { server } from "./server.js";
import { parameters } from "./settings.js";
import { load, save, storageFault } from "./store.js";
import { hasText, Tree } from "./tree.js";

const NOT_CONNECTED = "The server is not connected. Your text stays here.";
const STILL_WRITING = "Wait for the reply, or stop it. Your text stays here.";

// Its events are "leave", "open", "ask" and "change", and "unsent" for text that must go back into the composer.
class OpenChat extends EventTarget {
  id;
  tree = new Tree();
  drafts; // undefined while a chat is being opened
  opening; // a promise

  constructor() {
    super();
    chats.addEventListener("change", ({ detail: id }) => {
      if (id !== this.id) return;
      if (chats.get(id)) this.#tell("change");
      else this.#leaveDeleted();
    });
    replies.addEventListener("change", () => this.#tell("change"));
    this.addEventListener("change", () => replies.isWriting(this.id) || withdraw(STILL_WRITING));
    server.addEventListener("status", () => server.status === "ready" && withdraw(NOT_CONNECTED));
    addEventListener("pagehide", () => this.drafts?.writeAgain());
  }

  // The messages that are shown.
  get branch() {
    return this.tree.branch(chats.get(this.id)?.shown);
  }

  // The id of the last message that the model no longer reads, if any.
  get cutAfter() {
    return chats.get(this.id)?.cutAfter;
  }

  // A reload comes back to this tab's chat. A new tab starts with the last one that any tab opened.
  openLast() {
    return this.open(load("current", load("current"), "sessionStorage"));
  }

  // With no `id`, or an unknown one, it opens a new chat.
  open(id) {
    const isStored = Boolean(chats.get(id));
    this.drafts?.writeAgain();
    this.drafts = undefined;
    this.id = isStored ? id : randomId();
    this.tree = new Tree();
    for (const area of ["localStorage", "sessionStorage"]) save("current", this.id, area);
    this.#tell("leave");
    this.opening = this.#read(this.id, isStored);
    return this.opening;
  }

  // These three return false, and say why, if the server cannot be asked now.

  ask(content, attachments) {
    if (!this.#canAsk()) return false;
    const question = newMessage(this.branch.at(-1)?.id ?? null, { role: "user", content, attachments });
    const isNew = question.parent === null;
    const change = { isNew, messages: [question], sentDrafts: this.drafts.handOver("text", "attachments") };
    if (isNew) {
      change.fields = { title: titleOf(question) };
      this.drafts = new Drafts(this.id);
    }
    this.#answer(question, change).then((reply) => reply || this.#tell("unsent", { text: content, attachments }));
    return true;
  }

  edit(old, content) {
    if (!this.#canAsk()) return false;
    const question = newMessage(old.parent, { role: "user", content, attachments: old.attachments });
    const change = { messages: [question], sentDrafts: this.drafts.handOver(editOf(old)) };
    this.#replace(question, change, "The earlier question is shown again, and your edit is its last version.");
    return true;
  }

  retry(reply, { makesRoom = false } = {}) {
    if (!this.#canAsk()) return false;
    const question = this.tree.get(reply.parent);
    const change = { messages: [], fields: makesRoom ? this.#cutOf(this.tree.pathTo(question.id)) : {} };
    if (hasText(reply) || this.tree.children(reply.id).length) this.#replace(question, change, "The earlier answer stays.");
    else this.#answer(question, change);
    return true;
  }

  stop() {
    replies.stop(this.id);
  }

  show(messageId) {
    return chats.change(this.id, { fields: { shown: messageId } });
  }

  leaveOutOlder() {
    chats.change(this.id, { fields: this.#cutOf(this.branch) });
  }

  includeAll() {
    chats.change(this.id, { fields: { cutAfter: undefined } });
  }

  async #read(id, isStored) {
    try {
      const [tree, drafts] = await Promise.all([chats.open(id), Drafts.read(isStored ? id : NEW_CHAT)]);
      if (id !== this.id) return await this.opening;
      Object.assign(this, { tree, drafts });
    } catch (error) {
      notify(`${storageFault(error)} The chat could not be read.`);
      return this.open();
    }
    this.#tell("open");
    this.#tell("change");
  }

  // What this tab was typing there goes on in a new chat.
  #leaveDeleted() {
    const unsent = this.drafts?.ownAsOne() ?? {};
    this.drafts = undefined;
    this.open();
    this.#tell("unsent", unsent);
  }

  #canAsk() {
    if (replies.isWriting(this.id)) notify(STILL_WRITING);
    else if (server.status !== "ready") notify(NOT_CONNECTED);
    else return true;
    return false;
  }

  #cutOf(messages) {
    return { cutAfter: cutWithRoom(messages, this.cutAfter, chosenModel().context) ?? this.cutAfter };
  }

  #answer(question, change) {
    const { cutAfter } = { ...chats.get(this.id), ...change.fields };
    const reply = newMessage(question.id, { role: "assistant", content: "", reasoning: "", cutAfter });
    const fields = { ...change.fields, shown: reply.id, changed: Date.now() };
    const messages = promptOf([...this.tree.pathTo(question.parent), question], cutAfter);
    notify("");
    this.#tell("ask");
    const request = { model: chosenModel().name, messages, ...parameters() };
    return replies.write(this.id, { ...change, fields, messages: [...change.messages, reply] }, request);
  }

  // Answers on a new branch. If the server refuses, the old branch is shown again.
  async #replace(question, change, comfort) {
    const { id, tree } = this;
    const before = this.branch.at(-1).id;
    const reply = await this.#answer(question, change);
    if (!wasRefused(reply) || tree.branch(chats.get(id)?.shown).at(-1).id !== reply.id) return;
    await chats.change(id, { fields: { shown: before } });
    notify(`There was no reply: ${reply.error}. ${comfort}`);
  }

  #tell(name, detail) {
    this.dispatchEvent(new CustomEvent(name, { detail }));
  }
}

const newMessage = (parent, fields) => ({ id: randomId(), parent, created: Date.now(), ...fields });

function withdraw(notice) {
  if (byId("notice").textContent === notice) notify("");
}

export const chat = new OpenChat();
