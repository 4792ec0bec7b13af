import { byId } from "./dom.js";
import { load, save } from "./store.js";

const NUMBERS = ["temperature", "top_p", "top_k", "min_p", "max_tokens", "seed"];
const dialog = byId("settings");
const fields = [...dialog.querySelectorAll("[name]"), byId("effort")];
const nameOf = (field) => field.name || field.id;

export const settings = load("settings", {});

for (const field of fields) {
  field.value = settings[nameOf(field)] ?? "";
  field.addEventListener("input", () => {
    settings[nameOf(field)] = field.value;
    save("settings", settings);
    applyTheme();
  });
}

function applyTheme() {
  document.documentElement.style.colorScheme = settings.theme ?? "";
}
applyTheme();

export function openSettings(focused) {
  if (!dialog.open) dialog.showModal();
  dialog.querySelector(`[name=${focused}]`).focus();
}

export function parameters() {
  const given = NUMBERS.filter((name) => settings[name]).map((name) => [name, Number(settings[name])]);
  return { ...Object.fromEntries(given), reasoning_effort: settings.effort || null };
}
