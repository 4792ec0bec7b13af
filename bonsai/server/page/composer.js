// The box in which a question is written, and the context gauge under it.
import { createAttachments } from "./attachments.js";
import { chat } from "./chat.js";
import { estimatedTokens, laterCuts } from "./context.js";
import { bar, byId, count, notify } from "./dom.js";
import { isTouchScreen, sends } from "./message.js";
import { chosenModel } from "./models.js";
import { replies } from "./replies.js";
import { server } from "./server.js";

const NEARLY_FULL = 0.8;
const draft = byId("draft");
const attachments = createAttachments({
  input: draft,
  dropZone: document.querySelector("main"),
  list: byId("attached"),
  pickButton: byId("attach"),
  onError: notify,
  onChange: keepAttachments,
});

function keepText() {
  chat.drafts?.set("text", draft.value);
  showContext();
}

function keepAttachments() {
  chat.drafts?.set("attachments", attachments.get());
  showContext();
}

function clear() {
  draft.value = "";
  attachments.clear();
}

// Puts these in front of what the composer holds.
function prepend({ text = "", attachments: items = [] }) {
  draft.value = [text, draft.value].filter(Boolean).join("\n\n");
  attachments.set([...items, ...attachments.get()]);
}

// What was typed while the chat was opening stays, after its draft.
function restoreDraft() {
  const [hadText, hadAttachments] = [draft.value !== "", attachments.get().length > 0];
  prepend({ text: chat.drafts.get("text"), attachments: chat.drafts.get("attachments") });
  if (hadText) keepText();
  if (hadAttachments) keepAttachments();
}

function showContext() {
  const { context } = chosenModel();
  const items = attachments.get();
  const unsent = draft.value || items.length ? [{ id: "unsent", role: "user", content: draft.value, attachments: items }] : [];
  const { branch, cutAfter } = chat;
  const messages = [...branch, ...unsent];
  const tokens = estimatedTokens(messages, cutAfter);
  const isNearlyFull = Boolean(context) && tokens >= NEARLY_FULL * context;
  byId("context").hidden = !context || !messages.length;
  if (context) {
    const fill = bar(context, [isNearlyFull ? "read" : "cached", Math.min(tokens, context)]);
    byId("context").replaceChildren(fill, `about ${count(tokens)} of ${count(context)} tokens`);
  }
  byId("context-advice").hidden = !isNearlyFull || replies.isWriting(chat.id);
  byId("context-state").textContent = tokens < context ? "The model's context is nearly full." : "This may not fit the model's context.";
  byId("leave-out").hidden = !laterCuts(branch, cutAfter).length;
}

// Stop has a place of its own. In Send's place, the second click of a double click would land on it.
function showButtons() {
  const isWriting = replies.isWriting(chat.id);
  if (!isWriting && document.activeElement === byId("stop")) draft.focus();
  byId("stop").hidden = !isWriting;
  byId("send").classList.toggle("primary", !isWriting);
}

byId("composer").onsubmit = async (event) => {
  event.preventDefault();
  await chat.opening;
  if (attachments.isReading()) return notify("A file is still being read. Send again once it shows here.");
  const isEmpty = !draft.value.trim() && !attachments.get().length;
  if (!isEmpty && chat.ask(draft.value, attachments.get())) clear();
};
draft.oninput = keepText;
draft.onkeydown = (event) => {
  if (!sends(event)) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
byId("stop").onclick = () => chat.stop();
byId("leave-out").onclick = () => {
  chat.leaveOutOlder();
  draft.focus();
};
addEventListener("keydown", (event) => {
  // Esc also closes the settings, and an input method's list of candidates.
  if (event.key === "Escape" && !event.isComposing && !byId("settings").open) chat.stop();
});

chat.addEventListener("leave", () => chat.opening && clear());
chat.addEventListener("open", restoreDraft);
chat.addEventListener("ask", () => isTouchScreen() || draft.focus()); // a phone's keyboard would hide the reply
chat.addEventListener("unsent", ({ detail }) => {
  prepend(detail);
  keepText();
  keepAttachments();
});
chat.addEventListener("change", showButtons);
chat.addEventListener("change", showContext);
for (const event of ["status", "listing"]) server.addEventListener(event, showContext);
byId("model").addEventListener("change", showContext);
byId("settings").addEventListener("close", showContext);
