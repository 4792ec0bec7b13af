// Finding words in a chat: in its title, in every version of every message, and in the names of attachments.

const EXCERPT_BEFORE = 10;
const EXCERPT_LENGTH = 80;
const foldedTexts = new WeakMap(); // by message, as a chat is searched again whenever its reply grows

// Case, accents and the width of letters make no difference.
const folded = (text) => text.normalize("NFKD").replace(/\p{Mn}/gu, "").toLowerCase();
const textOf = ({ content, attachments = [] }) => [content, ...attachments.map(({ name }) => name)].join(" ");

// Undefined unless the chat has every word of `query`. Else it names the message that has the most of them, if any has one.
export function match(query, title, messages) {
  const words = folded(query).split(/\s+/).filter(Boolean);
  const missing = new Set(words.filter((word) => !folded(title).includes(word)));
  let best = { hits: [] };
  for (const message of messages) {
    if (!foldedTexts.has(message)) foldedTexts.set(message, folded(textOf(message)));
    const hits = words.filter((word) => foldedTexts.get(message).includes(word));
    for (const word of hits) missing.delete(word);
    if (hits.length > best.hits.length) best = { hits, message };
  }
  if (missing.size) return undefined;
  return best.message ? { messageId: best.message.id, excerpt: excerpt(textOf(best.message), best.hits[0]) } : {};
}

function excerpt(text, word) {
  const characters = [...text];
  // Folding changes lengths, so the word's place is counted out.
  let before = folded(text).indexOf(word);
  const at = characters.findIndex((character) => (before -= folded(character).length) < 0);
  const space = characters.indexOf(" ", Math.max(0, at - EXCERPT_BEFORE));
  const wordStart = space >= 0 && space < at ? space + 1 : at;
  const start = at <= EXCERPT_BEFORE ? 0 : wordStart;
  return (start ? "…" : "") + characters.slice(start, start + EXCERPT_LENGTH).join("");
}
