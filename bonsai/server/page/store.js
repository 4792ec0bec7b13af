// What the browser keeps. Each chat has a key of its own, so that two tabs do not overwrite each other's.
import { notify } from "./dom.js";

const PREFIX = "bonsai.v1.";

export function load(name, otherwise) {
  try {
    return JSON.parse(localStorage.getItem(PREFIX + name)) ?? otherwise;
  } catch {
    return otherwise;
  }
}

export function save(name, value) {
  try {
    localStorage.setItem(PREFIX + name, JSON.stringify(value));
  } catch {
    notify("This browser's storage is full or switched off, so new messages will not survive a reload. Deleting old chats makes room.");
  }
}

export const forget = (name) => localStorage.removeItem(PREFIX + name);

export function savedChats() {
  try {
    const names = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX + "chat."));
    return names.map((key) => load(key.slice(PREFIX.length))).filter((chat) => Array.isArray(chat?.messages));
  } catch {
    return [];
  }
}

// Calls `changed` when another tab saves `name`.
export function watch(name, changed) {
  addEventListener("storage", ({ key }) => key === PREFIX + name && changed());
}
