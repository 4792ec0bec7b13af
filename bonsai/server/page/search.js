// Finding words in the chats: in titles, in every version of every message, and in the names of attachments.
import { chats } from "./chats.js";

const EXCERPT_BEFORE = 12;
const EXCERPT_LENGTH = 80;

// Case, accents and the width of letters make no difference.
const folded = (text) => text.normalize("NFKD").replace(/\p{Mn}/gu, "").toLowerCase();

// The chats that have every word of `query`, by id. With each comes the message that has the most of them, if any has one.
export async function search(query, signal) {
  const words = folded(query).split(/\s+/).filter(Boolean);
  const found = new Map();
  for (const { id, title } of chats.newestFirst()) {
    const messages = (await chats.read(id)).all();
    if (signal.aborted) break;
    const missing = new Set(words.filter((word) => !folded(title).includes(word)));
    let best = { hits: [] };
    for (const message of messages) {
      const text = [message.content, ...(message.attachments ?? []).map(({ name }) => name)].join(" ");
      const searched = folded(text);
      const hits = words.filter((word) => searched.includes(word));
      for (const word of hits) missing.delete(word);
      if (hits.length > best.hits.length) best = { hits, text, messageId: message.id };
    }
    if (!missing.size) found.set(id, { messageId: best.messageId, excerpt: best.text && excerpt(best.text, best.hits[0]) });
  }
  return found;
}

function excerpt(text, word) {
  const characters = [...text];
  // Folding changes lengths, so the word's place is counted out.
  let before = folded(text).indexOf(word);
  const at = characters.findIndex((character) => (before -= folded(character).length) < 0);
  const start = Math.max(0, at - EXCERPT_BEFORE);
  return (start ? "…" : "") + characters.slice(start, start + EXCERPT_LENGTH).join("");
}
