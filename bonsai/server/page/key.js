// Asks for the API key when the server refuses the one in the settings, and says what was wrong with it.
import { byId, setText } from "./dom.js";
import { isWellFormedKey, server } from "./server.js";
import { openSettings } from "./settings.js";

const dialog = byId("settings");
const field = dialog.querySelector("[name=key]");
let askedAbout; // the page keeps trying a refused key, but asks only once, so that old chats can be read

function faultOf(key) {
  if (!key) return "This server needs an API key. Whoever runs it set one with --api-key.";
  if (!isWellFormedKey(key)) return "An API key has only ASCII letters, digits and punctuation, with no spaces.";
  return "The server refused this key. Check it for a missing or extra character.";
}

function tell(fault) {
  setText(byId("key-fault"), fault);
  field.ariaInvalid = Boolean(fault);
}

function forget() {
  askedAbout = undefined;
  tell("");
}

server.addEventListener("key-refused", () => {
  // In an open dialog, the key may be only half typed.
  if (dialog.open || server.refusedKey === askedAbout) return;
  askedAbout = server.refusedKey;
  tell(faultOf(askedAbout));
  openSettings("key");
});
server.addEventListener("listing", forget); // the key was accepted
field.addEventListener("input", forget);
field.addEventListener("keydown", (event) => event.key === "Enter" && forget());
dialog.addEventListener("close", () => server.retryNow());
