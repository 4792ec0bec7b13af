// Version 1 kept each chat and each draft under a key of localStorage. This moves them into the database.
// A key is removed only once its copy is stored, and copying twice adds nothing. So it may be interrupted, or run in two tabs.
import { checkedChat } from "./chat-file.js";
import { chats } from "./chats.js";
import { replaceDraft } from "./database.js";
import { notify } from "./dom.js";
import { load, PREFIX, storageFault } from "./store.js";

export async function migrate() {
  const faults = new Set();
  for (const key of Object.keys(localStorage)) {
    if (!key.startsWith(PREFIX)) continue;
    const name = key.slice(PREFIX.length);
    const [kind, id] = name.split(".");
    const text = localStorage.getItem(key);
    if (text === null || (kind !== "chat" && kind !== "draft")) continue;
    try {
      await (kind === "chat" ? chats.addMissing([checkedChat(JSON.parse(text))]) : copyDraft(id, load(name, "")));
      // A tab of the earlier release may have written it again meanwhile.
      if (localStorage.getItem(key) === text) localStorage.removeItem(key);
    } catch (error) {
      faults.add(error instanceof DOMException ? storageFault(error) : `${key} is damaged.`);
    }
  }
  if (faults.size) notify(`Some chats of an earlier release cannot be shown, and stay in localStorage. ${[...faults].join(" ")}`);
}

async function copyDraft(chatId, value) {
  if (value) await replaceDraft(undefined, { key: [chatId, "text", "version 1"], value, changed: Date.now() });
}
