// The list of chats: opening, searching, renaming, deleting, exporting and importing them.
import { chatsIn, fileOf } from "./chat-file.js";
import { chat } from "./chat.js";
import { chats } from "./chats.js";
import { reveal } from "./conversation.js";
import { button, byId, element, plural } from "./dom.js";
import { search } from "./search.js";
import { storageFault } from "./store.js";

const list = byId("chat-list");
let found; // the search's results, while there is a query
let searching = new AbortController();
let renaming = false;
let shownState;

function tell(text, isFault = false) {
  byId("list-notice").textContent = text;
  byId("list-notice").className = isFault ? "failure" : "";
}

function show() {
  const listed = chats.newestFirst().filter(({ id }) => !found || found.has(id));
  const state = JSON.stringify([chat.id, Boolean(found), listed.map(({ id, title }) => [id, title, found?.get(id)])]);
  // A streaming reply changes its chat many times a second, and a new list would swallow clicks.
  if (renaming || state === shownState) return;
  shownState = state;
  const hadFocus = list.contains(document.activeElement);
  list.replaceChildren(...listed.map(row));
  byId("no-match").hidden = !found || listed.length > 0;
  byId("export").disabled = !chats.newestFirst().length;
  if (hadFocus) focusOpenChat();
}

const focusOpenChat = () => (list.querySelector("[aria-current=true]") ?? byId("draft")).focus();

function row({ id, title }) {
  const { messageId, excerpt } = found?.get(id) ?? {};
  const open = async () => {
    await chat.open(id);
    if (messageId) (await reveal(messageId))?.animate({ background: ["var(--raised)", "transparent"] }, 2000);
  };
  const lines = [element("span", { dir: "auto" }, title), excerpt && element("small", { dir: "auto" }, excerpt)];
  const opener = element("button", { className: "opener", title, ariaCurrent: id === chat.id, onclick: open }, ...lines);
  const action = (name, run) =>
    Object.assign(button("", run), { className: `icon ${name.toLowerCase()}`, title: name, ariaLabel: `${name} ${title}` });
  const actions = [
    action("Rename", () => rename(item, id, title)),
    action("Export", () => exportChats([chats.get(id)], title)),
    action("Delete", () => remove(id, title)),
  ];
  const item = element("li", {}, opener, element("span", { className: "actions" }, ...actions));
  return item;
}

function rename(item, id, title) {
  const field = element("input", { value: title, dir: "auto", ariaLabel: "The chat's name", maxLength: 200 });
  field.onblur = async () => {
    const typed = field.value.trim();
    field.onblur = null;
    if (typed && typed !== title) await chats.change(id, { fields: { title: typed } });
    renaming = Boolean(list.querySelector("input:focus"));
    shownState = undefined;
    show();
    if (document.activeElement === document.body) focusOpenChat();
  };
  field.onkeydown = (event) => {
    if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
    if (event.key === "Escape") field.value = title;
    event.preventDefault();
    event.stopPropagation();
    field.blur();
  };
  renaming = true;
  item.replaceChildren(field);
  field.focus();
  field.select();
}

async function remove(id, title) {
  if (!confirm(`Delete “${title}”?`)) return;
  await chats.delete(id).catch((error) => tell(`${storageFault(error)} The chat was not deleted.`, true));
}

async function exportChats(wanted, name) {
  const whole = [];
  try {
    for (const stored of wanted) whole.push({ ...stored, messages: (await chats.read(stored.id)).all() });
  } catch (error) {
    return tell(`${storageFault(error)} Nothing was exported.`, true);
  }
  const href = URL.createObjectURL(fileOf(whole.filter(({ messages }) => messages.length)));
  element("a", { href, download: `${name}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000); // once the browser has begun to save it
}

async function importChats(file) {
  try {
    const given = await chatsIn(file);
    const added = await chats.addMissing(given);
    const messages = [...added.values()].flat().length;
    if (messages) tell(`Imported ${plural(messages, "message")} in ${plural(added.size, "chat")}.`);
    else tell(`${file.name} has nothing that is not here already.`);
  } catch (error) {
    const cause = error.name === "QuotaExceededError" ? storageFault(error) : error.message;
    tell(`Nothing was imported from ${file.name}: ${cause}`, true);
  }
}

async function runSearch() {
  searching.abort();
  const { signal } = (searching = new AbortController());
  const query = byId("search").value.trim();
  const results = query ? await search(query, signal) : undefined;
  if (signal.aborted) return;
  found = results;
  show();
}

function showUnsaved() {
  byId("unsaved").hidden = !chats.hasUnsaved;
  if (!chats.hasUnsaved) return;
  const advice = "New messages are only in this tab. Export them, or delete other chats to make room.";
  byId("unsaved").textContent = `${chats.fault} ${advice}`;
}

byId("new-chat").onclick = () => {
  chat.open();
  byId("draft").focus();
};
byId("search").oninput = runSearch;
byId("search").onkeydown = (event) => event.key === "Escape" && event.stopPropagation(); // it clears the field, and stops no reply
byId("export").onclick = () => exportChats(chats.newestFirst(), `bonsai-chats-${new Date().toISOString().slice(0, 10)}`);
byId("import").onclick = () => byId("import-file").click();
byId("import-file").onchange = ({ target }) => {
  const [file] = target.files;
  target.value = ""; // so that the same file can be picked again
  if (file) importChats(file);
};
chat.addEventListener("leave", show);
chats.addEventListener("change", show);
chats.addEventListener("change", showUnsaved);
addEventListener("beforeunload", (event) => chats.hasUnsaved && event.preventDefault());
