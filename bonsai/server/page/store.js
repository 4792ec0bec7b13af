// Small values that the page needs at once, such as the settings. The chats are in database.js.
import { notify } from "./dom.js";

export const PREFIX = "bonsai.v1.";

// All tabs share the area "localStorage". Each has a "sessionStorage" of its own, which outlives a reload.
export function load(name, otherwise, area = "localStorage") {
  try {
    return JSON.parse(window[area].getItem(PREFIX + name)) ?? otherwise;
  } catch {
    return otherwise;
  }
}

export function save(name, value, area = "localStorage") {
  try {
    window[area].setItem(PREFIX + name, JSON.stringify(value));
  } catch (error) {
    notify(`${storageFault(error)} Your settings last only until a reload.`);
  }
}

// Calls `changed` when another tab saves `name`.
export function watch(name, changed) {
  addEventListener("storage", ({ key }) => key === PREFIX + name && changed());
}

export function storageFault(error) {
  if (error.name === "QuotaExceededError") return "This browser's storage is full.";
  return `This browser's storage is switched off or has failed (${error.name}).`;
}
