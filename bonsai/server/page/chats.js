// This tab's copy of the chats, kept in step with the database and with the other tabs.
// A change is stored before it is shown, so whatever has been on the screen outlives a reload.
import * as database from "./database.js";
import { storageFault } from "./store.js";
import { Tree } from "./tree.js";

const NO_CHANGE = { isNew: false, fields: {}, messages: [], sentDrafts: [] };

// It tells of "change" events, whose detail is a chat's id.
class Chats extends EventTarget {
  fault = ""; // why the last write failed
  #chats = new Map();
  #trees = new Map(); // of the chats that this tab has opened
  #unsaved = new Map(); // by chat: the change that the database refused, which goes with the next one
  #lastTurn = Promise.resolve();

  constructor() {
    super();
    database.watch((id, messageIds) => this.#inTurn(() => this.#readAgain(id, messageIds)));
  }

  get hasUnsaved() {
    return this.#unsaved.size > 0;
  }

  get(id) {
    return this.#chats.get(id);
  }

  newestFirst() {
    return [...this.#chats.values()].sort((a, b) => b.changed - a.changed);
  }

  load() {
    return this.#inTurn(async () => {
      for (const chat of await database.readChats()) this.#chats.set(chat.id, chat);
    });
  }

  // The chat's tree, which from now on follows every change.
  open(id) {
    return this.#inTurn(async () => {
      this.#trees.set(id, await this.#treeOf(id));
      return this.#trees.get(id);
    });
  }

  // The chat's tree, for one look. It is not kept in memory.
  read(id) {
    return this.#inTurn(() => this.#treeOf(id));
  }

  // Resolves to false, having changed nothing, if the chat has been deleted.
  change(id, { isNew = false, fields = {}, messages = [], sentDrafts = [] }) {
    return this.#inTurn(() => this.#write(id, { isNew, fields, messages, sentDrafts }));
  }

  // For imports. Resolves to the ids of the messages that were new, by chat.
  addMissing(chats) {
    return this.#inTurn(async () => {
      const added = await database.addMissing(chats);
      for (const [id, messageIds] of added) await this.#readAgain(id, messageIds);
      return added;
    });
  }

  delete(id) {
    return this.#inTurn(async () => {
      if (!this.#unsaved.get(id)?.isNew) await database.deleteChat(id);
      await this.#forget(id);
    });
  }

  // One at a time, so that an older read cannot land on top of a newer write.
  #inTurn(work) {
    const turn = this.#lastTurn.then(work);
    this.#lastTurn = turn.catch(() => {}); // the caller gets the error
    return turn;
  }

  async #treeOf(id) {
    return this.#trees.get(id) ?? new Tree(this.#chats.has(id) ? await database.readMessages(id) : []);
  }

  async #write(id, change) {
    const whole = combined(this.#unsaved.get(id) ?? NO_CHANGE, change);
    let chat;
    try {
      chat = await database.writeChange(id, whole);
      this.#unsaved.delete(id);
    } catch (error) {
      this.fault = storageFault(error);
      this.#unsaved.set(id, whole);
      if (whole.isNew || this.#chats.has(id)) chat = { ...this.get(id), ...whole.fields, id };
    }
    await (chat ? this.#take(chat, change.messages) : this.#forget(id));
    return Boolean(chat);
  }

  async #readAgain(id, messageIds) {
    const chat = await database.readChat(id);
    if (!chat && this.#unsaved.get(id)?.isNew) return; // not deleted, but never stored
    if (!chat) return this.#forget(id);
    const wanted = this.#trees.has(id) ? messageIds : [];
    const messages = await Promise.all(wanted.map((messageId) => database.readMessage(id, messageId)));
    this.#take({ ...chat, ...this.#unsaved.get(id)?.fields }, messages.filter(Boolean));
  }

  #take(chat, messages) {
    this.#chats.set(chat.id, chat);
    for (const message of messages) this.#trees.get(chat.id)?.put(message);
    this.dispatchEvent(new CustomEvent("change", { detail: chat.id }));
  }

  async #forget(id) {
    const wasKnown = this.#chats.delete(id);
    this.#trees.delete(id);
    this.#unsaved.delete(id);
    this.dispatchEvent(new CustomEvent("change", { detail: id }));
    if (!wasKnown) return;
    // The deletion may have made room.
    for (const unsavedId of [...this.#unsaved.keys()]) await this.#write(unsavedId, NO_CHANGE);
  }
}

function combined(earlier, later) {
  const messages = new Map([...earlier.messages, ...later.messages].map((message) => [message.id, message]));
  return {
    isNew: earlier.isNew || later.isNew,
    fields: { ...earlier.fields, ...later.fields },
    messages: [...messages.values()],
    sentDrafts: [...earlier.sentDrafts, ...later.sentDrafts],
  };
}

export const chats = new Chats();
