// The list of chats: opening, searching, renaming, deleting, exporting and importing them.
import { chatsIn, fileOf, LONGEST_TITLE } from "./chat-file.js";
import { chat } from "./chat.js";
import { chats } from "./chats.js";
import { reveal } from "./conversation.js";
import { button, byId, element, notify, plural } from "./dom.js";
import { match } from "./search.js";
import { storageFault } from "./store.js";

const list = byId("chat-list");
let search; // the latest, while there is a query: { query, found }
let found; // of the latest search that has ended: each chat's match, by its id
let renaming = false;
let shownState;

function tell(text, isFault = false) {
  byId("list-notice").textContent = text;
  byId("list-notice").className = isFault ? "failure" : "";
}

function show() {
  const listed = chats.newestFirst().filter(({ id }) => !found || found.get(id));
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

function openChat(id) {
  notify(""); // it was about the chat that is left
  return chat.open(id);
}

function row({ id, title }) {
  const { messageId, excerpt } = found?.get(id) ?? {};
  const open = async () => {
    await openChat(id);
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
  const field = element("input", { value: title, dir: "auto", ariaLabel: "The chat's name", maxLength: LONGEST_TITLE });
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
    const cause = error instanceof DOMException ? storageFault(error) : error.message;
    tell(`Nothing was imported from ${file.name}: ${cause}`, true);
  }
}

// The old results stay on the screen until the new ones are whole.
async function runSearch() {
  const query = byId("search").value.trim();
  const started = query ? { query, found: new Map() } : undefined;
  const searched = query ? chats.newestFirst() : [];
  search = started;
  for (const { id } of searched) {
    await searchChat(started, id);
    if (search !== started) return; // more has been typed
  }
  found = started?.found;
  show();
}

async function searchChat({ query, found }, id) {
  try {
    const tree = await chats.read(id);
    found.set(id, chats.get(id) && match(query, chats.get(id).title, tree.all()));
  } catch (error) {
    tell(`${storageFault(error)} Some chats could not be searched.`, true);
  }
}

function showUnsaved() {
  byId("unsaved").hidden = !chats.hasUnsaved;
  if (!chats.hasUnsaved) return;
  const advice = "New messages are only in this tab. Export them, or delete other chats to make room.";
  byId("unsaved").textContent = `${chats.fault} ${advice}`;
}

byId("new-chat").onclick = () => {
  openChat();
  byId("draft").focus();
};
byId("search").oninput = runSearch;
byId("search").onkeydown = (event) => {
  if (event.key === "Escape") event.stopPropagation(); // it clears the field, and stops no reply
};
byId("export").onclick = () => exportChats(chats.newestFirst(), `bonsai-chats-${new Date().toISOString().slice(0, 10)}`);
byId("import").onclick = () => byId("import-file").click();
byId("import-file").onchange = ({ target }) => {
  const [file] = target.files;
  target.value = ""; // so that the same file can be picked again
  if (file) importChats(file);
};
chat.addEventListener("leave", show);
chats.addEventListener("change", async ({ detail: id }) => {
  if (search) await searchChat(search, id);
  show();
});
chats.addEventListener("change", showUnsaved);
addEventListener("beforeunload", (event) => chats.hasUnsaved && event.preventDefault());
