// Which of a conversation's messages the model reads, and about how many tokens they take.
import { contentOf } from "./attachments.js";
import { settings } from "./settings.js";
import { hasText } from "./tree.js";

// For what the server has not counted yet.
const CHARACTERS_PER_TOKEN = 3.5;
const TOKENS_PER_MESSAGE = 5;
const TOKENS_PER_IMAGE = 1000;
const SHORT_CHAT_TOKENS = 100;

export const wasRefused = (reply) => Boolean(reply?.error) && !hasText(reply);

// The messages after the one with the id `cutAfter`, or all if that is not among them.
// A refused question is left out, as one that is too long would fail every later one too.
function inContext(messages, cutAfter) {
  const recent = messages.slice(messages.findIndex(({ id }) => id === cutAfter) + 1);
  return recent.filter((message, at) => (message.role === "user" ? !wasRefused(recent[at + 1]) : hasText(message)));
}

// The `messages` of a request.
export function promptOf(messages, cutAfter) {
  const said = inContext(messages, cutAfter).map(({ role, content, reasoning, attachments = [] }) => ({
    role,
    content: contentOf(content, attachments),
    reasoning_content: reasoning || null,
  }));
  return [{ role: "system", content: settings.system ?? "" }, ...said];
}

function guessedTokens(messages) {
  const ofText = (text) => text.length / CHARACTERS_PER_TOKEN;
  const ofItem = ({ kind, data }) => (kind === "image" ? TOKENS_PER_IMAGE : ofText(data));
  const ofMessage = ({ content, attachments = [] }) => TOKENS_PER_MESSAGE + ofText(content) + sum(attachments.map(ofItem));
  return sum(messages.map(ofMessage));
}

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

// The server counted the tokens up to the last finished reply. What has changed since is a guess.
export function estimatedTokens(messages, cutAfter) {
  const guess = (some, cut) => guessedTokens([{ content: settings.system ?? "" }, ...inContext(some, cut)]);
  const guessedNow = guess(messages, cutAfter);
  const at = messages.findLastIndex((message) => message.done?.usage.completion_tokens);
  if (at < 0) return guessedNow;
  const { prompt_tokens, completion_tokens, completion_tokens_details } = messages[at].done.usage;
  // Chat templates drop the reasoning of past turns.
  const counted = prompt_tokens + completion_tokens - completion_tokens_details.reasoning_tokens;
  const guessedThen = guess(messages.slice(0, at + 1), messages[at].cutAfter);
  const correction = counted / guessedThen;
  if (guessedNow <= guessedThen) return correction * guessedNow;
  // Some languages take more tokens than we guess. But in a short chat the excess is the template's own.
  return counted + (guessedNow - guessedThen) * (guessedThen < SHORT_CHAT_TOKENS ? 1 : Math.max(1, correction));
}

// The later places at which the conversation could be cut. Each is just before a question.
export function laterCuts(messages, cutAfter) {
  const questions = inContext(messages, cutAfter).filter(({ role }) => role === "user");
  return questions.slice(1).map(({ parent }) => parent);
}

// The first cut that halves the tokens and leaves half of the context free, or else the last.
// After so large a cut the next turns hit the prefix cache, which a sliding window would miss every time.
export function cutWithRoom(messages, cutAfter, context) {
  const cuts = laterCuts(messages, cutAfter);
  const wanted = Math.min(context ?? Infinity, estimatedTokens(messages, cutAfter)) / 2;
  return cuts.find((id) => estimatedTokens(messages, id) <= wanted) ?? cuts.at(-1);
}
