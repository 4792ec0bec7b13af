// The form for share, cap and floor. It follows the server's values, and sends only those that were edited.
import { byId, setText } from "./dom.js";
import { parseNumber } from "./numbers.js";
import { server } from "./server.js";

// The limits are those of PATCH /sharing.
const RULES = {
  share: { name: "Share", min: 0, max: 100 },
  cap_ms: { name: "Cap", min: 0, max: 600000 },
  floor_ms: { name: "Floor", min: 0, max: 600000 },
};
const REFUSALS = {
  401: "The server refused the API key.",
  403: "This server has no API key, so only a browser on its own machine may change these.",
};
const form = byId("sharing");
const shown = {}; // by name: the text that was last put into the field

const editedNames = () => Object.keys(RULES).filter((name) => form.elements[name].value !== (shown[name] ?? ""));

function tell(text, { failed = false } = {}) {
  setText(byId("sharing-result"), text);
  byId("sharing-result").classList.toggle("failure", failed);
}

function follow(sharing) {
  const edited = editedNames();
  for (const name of Object.keys(RULES)) {
    const text = String(Math.max(sharing[name], 0)); // the server counts a negative setting as 0
    if (edited.includes(name) || text === shown[name]) continue;
    form.elements[name].value = shown[name] = text;
  }
}

function numberIn(name) {
  const field = form.elements[name];
  try {
    const number = parseNumber(field.value, RULES[name]);
    if (number === undefined) throw new RangeError(`${RULES[name].name} needs a number.`);
    return number;
  } catch (error) {
    field.ariaInvalid = true;
    field.focus();
    throw error;
  }
}

async function send(changes) {
  const response = await server.fetch("sharing", { method: "PATCH", body: JSON.stringify(changes) }).catch(() => null);
  if (!response) throw new Error("The server did not answer.");
  if (!response.ok) throw new Error(REFUSALS[response.status] ?? `The server answered with the status ${response.status}.`);
  return response.json();
}

form.onsubmit = async (event) => {
  event.preventDefault();
  const typed = Object.fromEntries(editedNames().map((name) => [name, form.elements[name].value]));
  const names = Object.keys(typed);
  if (!names.length) return tell("Nothing has been edited.");
  try {
    const sharing = await send(Object.fromEntries(names.map((name) => [name, numberIn(name)])));
    Object.assign(shown, typed);
    follow(sharing);
    tell("Applied, until the server restarts.");
  } catch (error) {
    tell(`Not applied. ${error.message}`, { failed: true });
  }
};

form.oninput = ({ target }) => {
  target.ariaInvalid = null;
  tell(editedNames().length ? "Not applied yet. Esc undoes your edits." : "");
};

form.onkeydown = (event) => {
  if (event.key !== "Escape" || !editedNames().length) return;
  event.stopPropagation(); // elsewhere, Esc stops the reply
  for (const name of editedNames()) Object.assign(form.elements[name], { value: shown[name] ?? "", ariaInvalid: null });
  tell("");
};

server.addEventListener("state", () => follow(server.state.sharing));
