// Chats as JSON: what Export writes, and the checks on what Import reads.
import { checkedAttachments } from "./attachments.js";
import { decodedText } from "./decode.js";
import { randomId } from "./dom.js";
import { NEW_CHAT } from "./drafts.js";

const FORMAT = "bonsai-chats";
const VERSION = 2;
const LARGEST_FILE_MB = 500; // a browser's strings end soon after
export const LONGEST_TITLE = 120;

// One line, cut between characters.
const asTitle = (text) => [...text.trim().slice(0, 2 * LONGEST_TITLE).replace(/\s+/g, " ")].slice(0, LONGEST_TITLE).join("");

export function titleOf({ content, attachments = [] }) {
  return asTitle(content) || asTitle(attachments[0]?.name ?? "") || "Untitled";
}

// Each of `chats` has its `messages`, parents first.
export function fileOf(chats) {
  const lines = chats.map((chat, index) => (index ? ",\n" : "") + JSON.stringify(chat));
  return new Blob([`{"format":"${FORMAT}","version":${VERSION},"chats":[\n`, ...lines, "\n]}\n"], { type: "application/json" });
}

// The file's chats. At the first fault, it throws an error that says where that is.
export async function chatsIn(file) {
  if (file.size > LARGEST_FILE_MB * 1e6) throw new Error(`it is larger than ${LARGEST_FILE_MB} MB`);
  if (!file.size) throw new Error("it is empty");
  const bytes = await file.arrayBuffer().catch(() => {
    throw new Error("it cannot be opened");
  });
  const text = decodedText(bytes);
  if (text === undefined) throw new Error("it is not UTF-8 text");
  const parsed = within("it is not JSON, or it is cut short", () => JSON.parse(text));
  if (parsed?.format !== FORMAT || !Array.isArray(parsed.chats)) throw new Error("it is not an export of Bonsai's chats");
  if (parsed.version > VERSION) throw new Error(`it is of version ${parsed.version}, which needs a later release of Bonsai`);
  return parsed.chats.map((chat, index) => within(`chat ${index + 1}`, () => checkedChat(chat)));
}

// A copy with only the fields that we know. It also takes a chat of version 1, whose messages were a plain list.
export function checkedChat(chat) {
  if (!Array.isArray(chat?.messages) || !chat.messages.length) throw new Error('"messages" must be a list of at least one');
  const messages = new Map();
  let previous;
  for (const [index, given] of chat.messages.entries()) {
    previous = within(`message ${index + 1}`, () => checkedMessage(given, { index, previous, earlier: messages }));
    messages.set(previous.id, previous);
  }
  const id = optional(chat, "id", "string");
  return {
    id: id && id !== NEW_CHAT ? id : randomId(),
    title: asTitle(optional(chat, "title", "string") ?? "") || titleOf(messages.values().next().value),
    changed: optional(chat, "changed", "number") ?? Date.now(),
    shown: optional(chat, "shown", "string"),
    cutAfter: optional(chat, "cutAfter", "string"),
    messages: [...messages.values()],
  };
}

function checkedMessage(given, { index, previous, earlier }) {
  const role = given?.role;
  if (role !== "user" && role !== "assistant") throw new Error('"role" must be "user" or "assistant"');
  if (typeof given.content !== "string") throw new Error('"content" must be a string');
  const id = optional(given, "id", "string") ?? `message-${index + 1}`;
  if (earlier.has(id)) throw new Error('an earlier message has the same "id"');
  const parent = given.parent === undefined ? (previous?.id ?? null) : given.parent;
  if (parent !== null && !earlier.has(parent)) throw new Error('"parent" must be null, or the id of an earlier message');
  const message = { id, parent, role, created: optional(given, "created", "number") ?? index, content: given.content };
  if (role === "user") return { ...message, attachments: checkedAttachments(given.attachments ?? []) };
  if (earlier.get(parent)?.role !== "user") throw new Error("a reply must come after a question");
  for (const name of ["reasoning", "error", "errorCode", "cutAfter"]) message[name] = optional(given, name, "string");
  return { ...message, done: optional(given, "done", "object") && checkedEnding(given.done) };
}

// What the page shows of a `done` frame.
export function checkedEnding({ finish_reason, usage, timings, notices }) {
  const figure = (value) => (Number.isFinite(value) ? value : 0);
  return {
    finish_reason: typeof finish_reason === "string" ? finish_reason : "stop",
    usage: {
      prompt_tokens: figure(usage?.prompt_tokens),
      completion_tokens: figure(usage?.completion_tokens),
      prompt_tokens_details: { cached_tokens: figure(usage?.prompt_tokens_details?.cached_tokens) },
      completion_tokens_details: { reasoning_tokens: figure(usage?.completion_tokens_details?.reasoning_tokens) },
    },
    timings: { first_token_ms: figure(timings?.first_token_ms), tokens_per_second: figure(timings?.tokens_per_second) },
    notices: Array.isArray(notices) ? notices.filter((notice) => typeof notice === "string") : [],
  };
}

function optional(holder, name, type) {
  const value = holder[name] ?? undefined;
  if (value !== undefined && typeof value !== type) throw new Error(`"${name}" must be of the type ${type}`);
  return value;
}

function within(place, work) {
  try {
    return work();
  } catch (error) {
    throw new Error(`${place}: ${error.message}`);
  }
}
