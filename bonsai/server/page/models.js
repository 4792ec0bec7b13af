// The model picker. The choice is a setting, and what it shows of loading comes from the server's state.
import { byId, setText } from "./dom.js";
import { server } from "./server.js";
import { changeSettings, settings } from "./settings.js";

const MARKS = { loaded: "loaded", loading: "loading…", waiting: "waiting…", failed: "failed to load" };
const picker = byId("model");
let asked; // the load that this page has asked for, until a state shows its result: {name, controller}

// The model that requests go to. `context` is in tokens, and `sees` says whether it takes images.
// A saved choice that this server lacks gives way to its default. Before the first connection, the result is empty.
export function chosenModel() {
  const model = server.listing.find(({ id }) => id === settings.model) ?? server.listing[0];
  if (!model) return {};
  return { name: model.id, context: model.max_model_len, sees: model.architecture.input_modalities.includes("image") };
}

// One of loaded, loading, waiting (for another model's requests to finish), failed and unloaded.
export function stageOf(name) {
  const { model, model_state, waiting_for, load_errors } = server.state;
  if (name === model && ["loaded", "loading"].includes(model_state)) return model_state;
  if (Object.hasOwn(waiting_for, name)) return "waiting";
  if (name === asked?.name) return "loading";
  return Object.hasOwn(load_errors, name) ? "failed" : "unloaded";
}

function showPicker() {
  const names = server.models;
  if (String(names) !== String([...picker.options].map((option) => option.value))) {
    picker.replaceChildren(...names.map((name) => new Option(name, name)));
  }
  picker.hidden = names.length < 2;
  const isKnown = server.status === "ready";
  for (const option of picker.options) {
    const mark = isKnown && MARKS[stageOf(option.value)];
    setText(option, mark ? `${option.value} (${mark})` : option.value);
  }
  // Not while nothing has changed, which would move the highlight in an open list.
  if (picker.value !== chosenModel().name) picker.value = chosenModel().name;
}

// Ollama's route loads a model when it is given no prompt. If that fails, the state says why.
async function load(name) {
  asked?.controller.abort(); // an earlier choice need not wait for its turn any longer
  const call = (asked = { name, controller: new AbortController() });
  const body = JSON.stringify({ model: name });
  await server.fetch("api/generate", { method: "POST", body, signal: call.controller.signal }).catch(() => {});
  await new Promise((resolve) => server.addEventListener("state", resolve, { once: true }));
  if (asked === call) asked = undefined;
}

picker.addEventListener("change", () => {
  changeSettings({ model: picker.value });
  load(picker.value);
  showPicker();
});
for (const event of ["status", "state"]) server.addEventListener(event, showPicker);
