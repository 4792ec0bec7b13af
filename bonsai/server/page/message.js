// One message on the page. Its `update` is called at every change of the chat, and does nothing unless its own part changed.
import { attachmentsView } from "./attachments.js";
import { chat } from "./chat.js";
import { estimatedTokens, laterCuts, wasRefused } from "./context.js";
import { button, copyButton, count, duration, element, plural, readingBar } from "./dom.js";
import { editOf } from "./drafts.js";
import { renderMarkdown } from "./markdown.js";
import { chosenModel } from "./models.js";
import { TOO_LARGE } from "./server.js";

const ENDINGS = { cancelled: "stopped", length: "cut off at the token limit" };
// What a chat can outgrow: the words for when older turns can be left out, and for when there are none.
const CONTEXT = {
  full: "The model's context is full.",
  alone: "This turn alone fills the model's context. Ask with less text, or start the server with a larger --context.",
};
const REQUEST_SIZE = {
  full: "Each turn sends all of the chat's images and files again.",
  alone: "This turn alone is too large. Ask with fewer files, or raise the server's max_request_size.",
};
const LONG_QUESTION = "This question alone may be longer than the model's context. If so, only a shorter one will help.";

export const isTouchScreen = () => matchMedia("(pointer: coarse)").matches;
// A phone's keyboard has no Shift-Enter, so there Enter is a new line.
export const sends = (event) => event.key === "Enter" && !event.shiftKey && !event.isComposing && !isTouchScreen();

export function questionView(message) {
  const files = message.attachments?.length ? [attachmentsView(message.attachments)] : [];
  const text = element("p", { className: "text", dir: "auto", hidden: !message.content }, message.content);
  const versions = versionsView();
  const editButton = button("Edit", () => edit(message.content).focus());
  const actions = element("footer", {}, versions.node, copyButton(() => message.content), editButton);
  const node = element("article", { className: "user", ariaLabel: "You" }, ...files, text, actions);

  function edit(value) {
    const field = element("textarea", { value, dir: "auto", ariaLabel: "Edit the message" });
    const close = () => node.replaceChildren(...files, text, actions);
    const send = () => (field.value.trim() || files.length) && chat.edit(message, field.value) && close();
    const cancel = () => {
      chat.drafts.set(editOf(message), "");
      close();
      editButton.focus();
    };
    field.oninput = () => chat.drafts.set(editOf(message), field.value);
    field.onkeydown = (event) => {
      if (event.key === "Escape" && !event.isComposing) cancel();
      else if (sends(event)) send();
      else return;
      event.preventDefault();
      event.stopPropagation();
    };
    const hint = element("span", {}, "The old version is kept.");
    node.replaceChildren(...files, field, element("footer", {}, hint, button("Cancel", cancel), button("Send again", send)));
    return field;
  }
  const unsentEdit = chat.drafts.get(editOf(message));
  if (typeof unsentEdit === "string") edit(unsentEdit);
  return { node, update: versions.update };
}

export function replyView() {
  const progress = element("div", { className: "progress" });
  const summary = element("summary");
  const thoughts = element("div", { className: "markdown" });
  const reasoning = element("details", { ontoggle: showText }, summary, thoughts);
  const content = element("div", { className: "markdown content plain" });
  const failure = element("p", { className: "failure" });
  const advice = element("p", { className: "advice" });
  const versions = versionsView();
  const figures = element("span", { className: "figures" });
  const copy = copyButton(() => shown.message.content);
  const retry = button("Retry", () => chat.retry(shown.message));
  const footer = element("footer", {}, versions.node, copy, retry, figures);
  const parts = [progress, reasoning, content, failure, advice, footer];
  const node = element("article", { className: "assistant", ariaLabel: "Bonsai" }, ...parts);
  let shown = {};

  // `frame` is the latest of a reply that is under way.
  function update(state) {
    versions.update(state);
    const { message, cutAfter } = state;
    const frame = message.done || message.error ? undefined : state.frame;
    if (message === shown.message && frame === shown.frame && cutAfter === shown.cutAfter) return;
    shown = { message, frame, cutAfter };
    node.ariaBusy = Boolean(frame);
    progress.replaceChildren(...(frame && frame.type !== "token" ? waiting(frame) : []));
    reasoning.hidden = !message.reasoning;
    summary.textContent = frame && !message.content ? "Reasoning…" : "Reasoning";
    showText();
    failure.textContent = frame ? "" : failureOf(message);
    advice.replaceChildren(...waysOn(message, cutAfter));
    footer.hidden = Boolean(frame);
    copy.hidden = !message.content;
    figures.textContent = message.done ? describe(message.done) : "";
  }

  function showText() {
    if (!shown.message) return;
    if (reasoning.open) renderMarkdown(thoughts, shown.message.reasoning ?? "");
    if (content.classList.contains("plain")) content.textContent = shown.message.content;
    else renderMarkdown(content, shown.message.content);
  }

  function format() {
    content.classList.remove("plain");
    content.replaceChildren();
    showText();
  }
  return { node, update, format };
}

// ‹ 2 / 3 ›
function versionsView() {
  const node = element("span", { className: "versions", hidden: true });
  let shownIds;

  function arrow(sign, label, version) {
    const choose = () => node.dispatchEvent(new CustomEvent("choose-version", { bubbles: true, detail: { id: version.id, label } }));
    return Object.assign(button(sign, choose), { ariaLabel: label, title: label, disabled: !version });
  }

  function update({ message, versions }) {
    const ids = versions.map(({ id }) => id).join();
    if (ids === shownIds) return;
    shownIds = ids;
    node.hidden = versions.length < 2;
    if (node.hidden) return;
    const at = versions.indexOf(message);
    const place = element("span", {}, `${at + 1} / ${versions.length}`);
    node.replaceChildren(arrow("‹", "Previous version", versions[at - 1]), place, arrow("›", "Next version", versions[at + 1]));
  }
  return { node, update };
}

function waiting(frame) {
  if (frame.type === "queued") return [frame.position > 1 ? `Number ${frame.position} in the queue` : "Next in the queue"];
  if (!frame.total) return ["Sending"];
  const doing = frame.type === "yielded" ? "Giving way at" : "Reading";
  return [readingBar(frame), `${doing} ${count(frame.read)} of ${plural(frame.total, "token")}, ${count(frame.cached)} from the cache`];
}

function failureOf(reply) {
  if (wasRefused(reply)) return `There was no reply: ${reply.error}. Until there is one, later turns leave this question out.`;
  if (reply.done) return "";
  return `This reply did not finish: ${reply.error ?? "its page was closed or reloaded"}.`;
}

function limitReached({ errorCode, done }) {
  if (errorCode === TOO_LARGE) return REQUEST_SIZE;
  if (errorCode === "context_length_exceeded") return CONTEXT;
  if (done?.finish_reason !== "length") return undefined;
  const tokens = done.usage.prompt_tokens + done.usage.completion_tokens;
  return tokens >= (chosenModel().context ?? Infinity) ? CONTEXT : undefined;
}

function waysOn(reply, cutAfter) {
  const limit = limitReached(reply);
  if (!limit) return [];
  const asked = chat.tree.pathTo(reply.parent);
  if (!laterCuts(asked, cutAfter).length) return [limit.alone];
  // The question's size is only an estimate, so the button stays.
  const mayNotHelp = estimatedTokens(asked.slice(-1)) >= chosenModel().context;
  return [mayNotHelp ? LONG_QUESTION : limit.full, button("Leave out older messages and retry", () => chat.retry(reply, { makesRoom: true }))];
}

function describe({ finish_reason, usage, timings, notices }) {
  const figures = [
    `first token in ${duration(timings.first_token_ms)}`,
    `${timings.tokens_per_second.toFixed(1)} tokens/s`,
    `${count(usage.prompt_tokens_details.cached_tokens)} of ${plural(usage.prompt_tokens, "prompt token")} cached`,
  ];
  return [ENDINGS[finish_reason], ...(usage.completion_tokens ? figures : []), ...notices].filter(Boolean).join(" · ");
}
