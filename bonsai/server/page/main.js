import "./chat-list.js";
import { chat } from "./chat.js";
import { chats } from "./chats.js";
import "./composer.js";
import "./conversation.js";
import { byId, notify } from "./dom.js";
import "./key.js";
import { migrate } from "./migration.js";
import { showScheduler } from "./scheduler.js";
import { server } from "./server.js";
import { openSettings } from "./settings.js";
import "./status.js";
import { load, storageFault } from "./store.js";

function showChats(shown) {
  byId("toggle-chats").ariaExpanded = shown;
  document.body.classList.toggle("choosing", shown);
}

byId("toggle-chats").onclick = ({ target }) => {
  showScheduler(false);
  showChats(target.ariaExpanded !== "true");
};
byId("toggle-scheduler").onclick = () => {
  showChats(false);
  showScheduler(byId("scheduler").hidden);
};
chat.addEventListener("leave", () => showChats(false));
byId("open-settings").onclick = () => openSettings("system");

showScheduler(load("scheduler", false));
try {
  await migrate();
  await chats.load();
} catch (error) {
  notify(`${storageFault(error)} Chats last only until a reload.`);
}
await chat.openLast();
server.connect();
