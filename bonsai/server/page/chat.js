// The chats, and the composer. Each chat may have a reply under way.
import { button, byId, element, notify, randomId } from "./dom.js";
import { questionView, replyView, sends } from "./message.js";
import { server } from "./server.js";
import { parameters, settings } from "./settings.js";
import { forget, load, save, savedChats } from "./store.js";

const REDRAW_MS = 50;
const draft = byId("draft");
const scroller = byId("scroller");
const chats = new Map(savedChats().map((chat) => [chat.id, chat]));
const replies = new Map(); // by chat: the request, and its latest frame
let current, lastView, redraw, follows;

const keep = (chat) => chats.has(chat.id) && save(`chat.${chat.id}`, chat);
const draftName = (chat) => `draft.${chat.messages.length ? chat.id : "new"}`;

function open(chat = { id: randomId(), messages: [] }) {
  current = chat;
  save("current", chat.id);
  draft.value = load(draftName(chat), "");
  document.dispatchEvent(new Event("chat-opened"));
  showAll();
}

function remove(chat) {
  if (!confirm("Delete this chat?")) return;
  replies.get(chat)?.request.cancel();
  chats.delete(chat.id);
  forget(`chat.${chat.id}`);
  forget(draftName(chat));
  if (chat === current) open();
  else showList();
}

// Replaces the messages from `index` on with a question and its reply. False if it cannot now.
function ask(index, content) {
  const chat = current;
  const obstacle = replies.has(chat) ? "Stop the reply first." : server.status === "ready" ? "" : "The server is not connected. Your text stays here.";
  notify(obstacle);
  if (obstacle) return false;
  const asked = [...chat.messages.slice(0, index), { role: "user", content }];
  // A question that got no reply is left out: if it was too long, it would fail every later one too.
  const empty = (message) => message && !message.content && !message.reasoning;
  const said = asked.filter((message, at) => !empty(message) && !(message.role === "user" && empty(asked[at + 1])));
  const messages = [
    { role: "system", content: settings.system ?? "" },
    ...said.map(({ role, content, reasoning }) => ({ role, content, reasoning_content: reasoning || null })),
  ];
  const message = { role: "assistant", content: "", reasoning: "" };
  chats.set(chat.id, Object.assign(chat, { messages: [...asked, message], changed: Date.now() }));
  const request = server.generate({ messages, ...parameters() }, (frame) => take(chat, message, frame));
  replies.set(chat, { request, frame: {} });
  keep(chat);
  showAll();
  draft.focus();
  return true;
}

function take(chat, message, frame) {
  if (frame.type === "token") message[frame.channel] += frame.text;
  if (frame.type === "done") message.done = frame;
  if (frame.type === "error") message.error = frame.message;
  replies.get(chat).frame = frame;
  if (message.done || message.error) {
    replies.delete(chat);
    keep(chat);
  }
  if (chat === current) redraw ??= setTimeout(showReply, REDRAW_MS);
}

function showList() {
  const newestFirst = [...chats.values()].sort((a, b) => b.changed - a.changed);
  const rows = newestFirst.map((chat) => {
    const title = chat.messages[0].content.trim().slice(0, 80);
    const opener = Object.assign(button(title, () => open(chat)), { ariaCurrent: chat === current });
    const deleter = Object.assign(button("×", () => remove(chat)), { ariaLabel: `Delete ${title}` });
    return element("li", {}, opener, deleter);
  });
  const focused = byId("chat-list").contains(document.activeElement);
  byId("chat-list").replaceChildren(...rows);
  if (focused) (byId("chat-list").querySelector("[aria-current=true]") ?? draft).focus();
}

function showAll() {
  const { messages } = current;
  const views = messages.map((message, index) => {
    if (message.role === "user") return questionView(message, (text) => ask(index, text));
    const view = replyView(message, index === messages.length - 1 && (() => ask(index - 1, messages[index - 1].content)));
    view.update();
    return view;
  });
  lastView = views.at(-1);
  byId("messages").replaceChildren(...views.map((view) => view.node));
  byId("welcome").hidden = messages.length > 0;
  follows = true;
  showList();
  showReply();
}

function showReply() {
  redraw = undefined;
  const reply = replies.get(current);
  lastView?.update(reply?.frame);
  if (!reply && document.activeElement === byId("stop")) draft.focus();
  byId("stop").hidden = !reply;
  byId("send").hidden = Boolean(reply);
  follow();
}

function follow() {
  if (follows) scroller.scrollTop = scroller.scrollHeight;
}

// The view follows the reply until the reader scrolls up, and again once they are back at the end.
let lastTop = 0;
scroller.onscroll = () => {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
  follows = atEnd || (follows && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
};
new ResizeObserver(follow).observe(scroller);

const stop = () => replies.get(current)?.request.cancel();

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  const name = draftName(current);
  if (draft.value.trim() && ask(current.messages.length, draft.value)) {
    draft.value = "";
    forget(name);
  }
};
draft.oninput = () => save(draftName(current), draft.value);
draft.onkeydown = (event) => {
  if (!sends(event)) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
byId("stop").onclick = stop;
byId("new-chat").onclick = () => {
  open();
  draft.focus();
};
addEventListener("keydown", (event) => event.key === "Escape" && !byId("settings").open && stop());
// A phone may discard a hidden tab without a word.
for (const name of ["pagehide", "visibilitychange"]) addEventListener(name, () => replies.forEach((_, chat) => keep(chat)));
addEventListener("storage", ({ key }) => {
  // Another tab has changed a chat. Going on from the old copy would overwrite what it added.
  const id = key?.split(".chat.")[1];
  if (!id || replies.has(chats.get(id))) return;
  const saved = load(`chat.${id}`);
  if (saved) chats.set(id, Object.assign(chats.get(id) ?? {}, saved));
  else chats.delete(id);
  if (id === current.id && saved) showAll();
  else showList();
});

open(chats.get(load("current")));
