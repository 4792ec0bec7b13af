import "./chat.js";
import { byId, notify } from "./dom.js";
import "./key.js";
import "./scheduler.js";
import { server } from "./server.js";
import { openSettings } from "./settings.js";
import "./status.js";
import { load, save } from "./store.js";

server.addEventListener("status", () => server.status === "ready" && notify(""));

function showChats(shown) {
  byId("toggle-chats").ariaExpanded = shown;
  document.body.classList.toggle("choosing", shown);
}

function showScheduler(shown) {
  byId("toggle-scheduler").ariaExpanded = shown;
  byId("scheduler").hidden = !shown;
  save("scheduler", shown);
  if (shown) server.watch();
}

byId("toggle-chats").onclick = ({ target }) => {
  showScheduler(false);
  showChats(target.ariaExpanded !== "true");
};
byId("toggle-scheduler").onclick = () => {
  showChats(false);
  showScheduler(byId("scheduler").hidden);
};
document.addEventListener("chat-opened", () => showChats(false));
byId("open-settings").onclick = () => openSettings("system");

showScheduler(load("scheduler", false));
server.connect();
