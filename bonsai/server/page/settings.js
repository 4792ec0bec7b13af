// The settings, which all tabs share, and their dialog.
import { byId, notify } from "./dom.js";
import { parseNumber } from "./numbers.js";
import { load, save, watch } from "./store.js";

const NUMBERS = {
  temperature: { name: "Temperature", min: 0, max: 100 },
  top_p: { name: "Top-p", min: 0, max: 1 },
  top_k: { name: "Top-k", min: 0, whole: true },
  min_p: { name: "Min-p", min: 0, max: 1 },
  max_tokens: { name: "Longest reply", min: 1, whole: true },
  seed: { name: "Seed", whole: true },
};
const dialog = byId("settings");
const fields = [...dialog.querySelectorAll("[name]"), byId("effort")];
const numberFields = fields.filter((field) => field.name in NUMBERS);

// Texts, by name. A blank or missing one means the default.
export const settings = {};

// Only `changes` are written over what is stored, so another tab's changes stay.
export function changeSettings(changes) {
  save("settings", { ...load("settings", {}), ...changes });
  Object.assign(settings, changes);
  applyTheme();
}

// What is wrong with a setting's text, or "".
function faultOf(name, text) {
  try {
    if (name in NUMBERS) parseNumber(text, NUMBERS[name]);
    return "";
  } catch (error) {
    return error.message;
  }
}

function takeStored() {
  for (const [name, text] of Object.entries(load("settings", {}))) {
    if (text === settings[name]) continue;
    // Earlier releases stored numbers unchecked.
    settings[name] = typeof text === "string" && !faultOf(name, text) ? text : "";
    const field = fields.find((candidate) => candidate.name === name);
    if (field) field.value = settings[name];
  }
  applyTheme();
}

function applyTheme() {
  document.documentElement.style.colorScheme = settings.theme ?? "";
}

// Saves the numbers that are good and have changed. Returns the fields of the bad ones.
function saveNumbers() {
  const bad = numberFields.filter((field) => faultOf(field.name, field.value));
  for (const field of numberFields) {
    field.ariaInvalid = bad.includes(field);
    if (bad.includes(field) || field.value === (settings[field.name] ?? "")) continue;
    field.value = parseNumber(field.value, NUMBERS[field.name]) ?? "";
    changeSettings({ [field.name]: field.value });
  }
  byId("settings-fault").textContent = bad.map((field) => faultOf(field.name, field.value)).join(" ");
  return bad;
}

function dropBadNumbers() {
  const bad = saveNumbers();
  if (bad.length) notify(`${byId("settings-fault").textContent} The earlier value stays.`);
  for (const field of bad) field.value = settings[field.name] ?? "";
  saveNumbers();
}

for (const field of fields) {
  // A number is saved only once it is typed in full, as a bad 500 begins with a good 50.
  if (numberFields.includes(field)) field.addEventListener("change", saveNumbers);
  else field.addEventListener("input", () => changeSettings({ [field.name]: field.value }));
}
// If the message went only when its field was left, Done would move from under the click.
dialog.addEventListener("input", () => (byId("settings-fault").textContent = ""));
dialog.addEventListener("cancel", dropBadNumbers);
dialog.addEventListener("submit", (event) => {
  const [firstBad] = saveNumbers();
  if (!firstBad) return;
  event.preventDefault();
  firstBad.focus();
});

export function openSettings(focused) {
  if (!dialog.open) dialog.showModal();
  dialog.querySelector(`[name=${focused}]`).focus();
}

// The settings that go into a request.
export function parameters() {
  const given = Object.keys(NUMBERS).filter((name) => settings[name]);
  const numbers = given.map((name) => [name, parseNumber(settings[name], NUMBERS[name])]);
  return { ...Object.fromEntries(numbers), reasoning_effort: settings.effort || null };
}

watch("settings", takeStored);
takeStored();
