// The model picker.
import { byId } from "./dom.js";
import { server } from "./server.js";

// The model that requests go to. `context` is in tokens, and `sees` says whether it takes images.
export function chosenModel() {
  return { name: byId("model").value, context: server.health.context, sees: true };
}
