// What has been typed and not sent. Each tab writes records of its own, so two tabs on one chat keep both their drafts.
import { readDrafts, replaceDraft } from "./database.js";
import { notify, randomId } from "./dom.js";
import { load, save, storageFault } from "./store.js";

export const NEW_CHAT = "new"; // in place of the id of a chat that has no message yet
export const editOf = (question) => `edit ${question.id}`;

const ownIds = new Set(load("drafts", [], "sessionStorage")); // of the records that this tab wrote, before a reload too
const unsaved = new Map(); // by chat: its Drafts, if the storage has refused one of them
const isOwn = ({ key: [, , id] }) => ownIds.has(id);

// The drafts of one chat, by field: "text", "attachments", or `editOf(question)`.
export class Drafts {
  #chatId;
  #records = new Map(); // by field: { key, value, changed }
  #written = new Set(); // keys that we made, and that no other tab writes. A duplicated tab has our `ownIds` too.

  // A field with no draft of this tab's starts from the newest of another's, as that tab may have been closed.
  constructor(chatId, stored = []) {
    this.#chatId = chatId;
    const bestLast = stored.toSorted((a, b) => isOwn(a) - isOwn(b) || a.changed - b.changed);
    for (const record of bestLast) this.#records.set(record.key[1], record);
  }

  static async read(chatId) {
    if (unsaved.has(chatId)) return unsaved.get(chatId);
    const stored = await readDrafts(chatId).catch(() => []); // the first write will say what is wrong with the storage
    return new Drafts(chatId, stored);
  }

  get(field) {
    return this.#records.get(field)?.value;
  }

  // All that this tab has typed and attached, as the draft of one message.
  ownAsOne() {
    const values = [...this.#records.values()].filter(isOwn).map(({ value }) => value);
    return { text: values.filter((value) => typeof value === "string").join("\n\n"), attachments: values.find(Array.isArray) };
  }

  // `value` is a text or a list. An empty one removes the draft.
  set(field, value) {
    const oldKey = this.#records.get(field)?.key;
    const key = this.#written.has(oldKey) ? oldKey : this.#newKey(field);
    const record = value.length ? { key, value, changed: Date.now() } : undefined;
    if (record) this.#records.set(field, record);
    else this.#records.delete(field);
    this.#store(oldKey, record);
  }

  // Forgets these fields, and returns their keys. The write that stores the message deletes them.
  handOver(...fields) {
    const keys = fields.map((field) => this.#records.get(field)?.key).filter(Boolean);
    for (const field of fields) this.#records.delete(field);
    return keys;
  }

  // Another tab may have gone on from a draft of ours and so replaced it, or the storage may have been full.
  writeAgain() {
    for (const record of this.#records.values()) {
      if (isOwn(record)) this.#store(undefined, record);
    }
  }

  #store(oldKey, record) {
    replaceDraft(oldKey, record).catch((error) => {
      unsaved.set(this.#chatId, this);
      notify(`${storageFault(error)} What you have not sent lasts only until a reload.`);
    });
  }

  #newKey(field) {
    const id = randomId();
    const key = [this.#chatId, field, id];
    this.#written.add(key);
    ownIds.add(id);
    save("drafts", [...ownIds], "sessionStorage");
    return key;
  }
}
