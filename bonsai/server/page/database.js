// The chats in IndexedDB. No write replaces a whole chat, so that no tab can wipe what another has written.
//
//   chats     { id, title, changed, shown, cutAfter }       a write changes only the fields that it names
//   messages  by [chat, id]; see tree.js                    only the tab that made a message ever rewrites it
//   drafts    by [chat, field, id]; see drafts.js           likewise
import { Tree } from "./tree.js";
import { openDB } from "./vendor/idb.js";

const VERSION = 2; // version 1 was in localStorage
const STORES = ["chats", "messages", "drafts"];
const otherTabs = new BroadcastChannel("bonsai.chats");
let connection;

// A connection that the browser has closed is opened again at the next use.
function connect() {
  const forget = () => (connection = undefined);
  connection ??= openDB("bonsai", VERSION, {
    upgrade(database) {
      database.createObjectStore("chats", { keyPath: "id" });
      database.createObjectStore("messages");
      database.createObjectStore("drafts", { keyPath: "key" });
    },
    // A later release, in another tab, is waiting to upgrade the database.
    blocking(_, __, event) {
      event.target.close();
      forget();
    },
    terminated: forget,
  });
  return connection;
}

// An array sorts after every text, so this range holds each key that begins with the chat's id.
const keysOf = (chatId) => IDBKeyRange.bound([chatId], [chatId, []]);

// All of `work` is stored, or none of it. Returns what `work` does.
async function transact(names, work, options) {
  const transaction = (await connect()).transaction(names, "readwrite", options);
  const stores = Object.fromEntries(names.map((name) => [name, transaction.objectStore(name)]));
  try {
    const [result] = await Promise.all([work(stores, transaction), transaction.done]);
    return result;
  } catch (error) {
    throw transaction.error ?? error; // its requests say only that it was aborted
  }
}

// Called inside a transaction, once a request has come back. The other tabs' reads then wait for its end.
// After the commit it would be too late: this tab may be closed in between, and the others would never know.
const announce = (id, messages) => otherTabs.postMessage({ id, messageIds: messages.map((message) => message.id) });

// Calls `changed(id, messageIds)` when another tab writes or deletes a chat.
export function watch(changed) {
  otherTabs.onmessage = ({ data }) => changed(data.id, data.messageIds);
}

export const readChats = async () => (await connect()).getAll("chats");
export const readChat = async (id) => (await connect()).get("chats", id);
export const readMessages = async (chatId) => (await connect()).getAll("messages", keysOf(chatId));
export const readMessage = async (chatId, id) => (await connect()).get("messages", [chatId, id]);
export const readDrafts = async (chatId) => (await connect()).getAll("drafts", keysOf(chatId));

// Returns the chat as it now is, or undefined if it has been deleted: only a change that `isNew` can make a chat.
export function writeChange(id, { isNew, fields, messages, sentDrafts }) {
  return transact(STORES, async (stores) => {
    const stored = await stores.chats.get(id);
    if (!stored && !isNew) return undefined;
    const chat = { ...stored, ...fields, id };
    announce(id, messages);
    await Promise.all([
      stores.chats.put(chat),
      ...messages.map((message) => stores.messages.put(message, [id, message.id])),
      ...sentDrafts.map((key) => stores.drafts.delete(key)),
    ]);
    return chat;
  });
}

// Adds what the database lacks of each of `chats`, and changes nothing that it has. Returns the new messages' ids, by chat.
export function addMissing(chats) {
  async function add(stores) {
    const added = new Map();
    for (const { messages, ...chat } of chats) {
      const isKnown = await stores.chats.getKey(chat.id);
      const own = new Tree(await stores.messages.getAll(keysOf(chat.id)));
      const missing = own.missingFrom(new Tree(messages));
      if (!isKnown) await stores.chats.add(chat);
      await Promise.all(missing.map((message) => stores.messages.add(message, [chat.id, message.id])));
      if (!missing.length) continue;
      announce(chat.id, missing);
      // A file may hold the same chat twice.
      added.set(chat.id, [...(added.get(chat.id) ?? []), ...missing.map(({ id }) => id)]);
    }
    return added;
  }
  // Strict, as the other copy may be deleted next.
  return transact(["chats", "messages"], add, { durability: "strict" });
}

export function deleteChat(id) {
  return transact(STORES, async ({ chats, messages, drafts }) => {
    await chats.delete(id);
    announce(id, []);
    await Promise.all([messages.delete(keysOf(id)), drafts.delete(keysOf(id))]);
  });
}

// Either may be missing.
export function replaceDraft(oldKey, draft) {
  return transact(["drafts"], ({ drafts }, transaction) => {
    const requests = [oldKey && drafts.delete(oldKey), draft && drafts.put(draft)];
    // Left to commit by itself, it would be aborted if the tab closed just now.
    transaction.commit();
    return Promise.all(requests);
  });
}
