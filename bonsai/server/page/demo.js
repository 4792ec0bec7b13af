// A stream, then a long prompt, then a short question that should overtake it.
import { duration, plural, randomId } from "./dom.js";
import { chosenModel } from "./models.js";
import { server } from "./server.js";

const READ_SECONDS = 6;
const STREAM_LEAD = 8; // frames of the stream's text before the long prompt is sent

// Notes what a request's frames say, and lets the story wait for that.
class DemoRequest {
  textFrames = 0;
  read = 0;
  isRead = false;
  last; // the `done` or `error` frame
  #request;
  #changes = new EventTarget();

  constructor(label, fields) {
    // A new salt keeps the cache from spoiling a second run.
    const whole = { ...fields, ignore_eos: true, cache_salt: randomId() };
    this.#request = server.generate(whole, (frame) => this.#take(frame), label);
  }

  cancel() {
    if (!this.last) this.#request.cancel();
  }

  // Waits until `holds()`, or until the request has ended. Its error is thrown.
  async until(holds = () => false) {
    while (!this.last && !holds()) {
      await new Promise((resolve) => this.#changes.addEventListener("change", resolve, { once: true }));
    }
    if (this.last?.type === "error") throw new Error(this.last.message);
  }

  #take(frame) {
    if (frame.type === "token") this.textFrames++;
    if (frame.type === "progress") {
      this.read = frame.read;
      this.isRead = frame.read === frame.total;
    }
    if (frame.type === "done" || frame.type === "error") this.last = frame;
    this.#changes.dispatchEvent(new Event("change"));
  }
}

// As many tokens as take some seconds to read, and leave room for the other two requests.
function longPrompt({ read_rate, context, kv_tokens }) {
  const room = Math.min(context, kv_tokens / 2) - 16;
  const length = Math.floor(Math.min(Math.max((read_rate ?? 200) * READ_SECONDS, 192), room, 32768));
  return Array.from({ length }, (_, index) => 64 + ((index * index) % 53));
}

async function play(start, tell) {
  const model = chosenModel().name;
  tell("A stream starts…");
  const stream = start("stream", { model, prompt: "Once upon a time" });
  // Until the model has been loaded, the state's sizes are another's.
  await stream.until(() => stream.textFrames >= STREAM_LEAD && server.state.model_state === "loaded" && server.state.model === model);

  const prompt = longPrompt(server.state);
  const long = start("long prompt", { model, prompt, max_tokens: 4 });
  tell(`A prompt of ${plural(prompt.length, "token")} arrives, to be read in pieces…`);
  await long.until(() => long.read >= prompt.length / 5);

  const short = start("short question", { model, prompt: "2 + 2 =", max_tokens: 8 });
  tell("A short question arrives…");
  // A read ends with its first token. That token may have no text yet, so the text is no sign of the order.
  await short.until(() => short.isRead);
  const overtook = !long.isRead;
  if (overtook) tell("The short question has overtaken. The long read goes on…");
  await short.until();
  await long.until();
  stream.cancel();
  await stream.until();
  return `${shortStory(overtook, short.last.timings, long.last.timings)} ${streamStory(stream.last)}`;
}

function shortStory(overtook, short, long) {
  const [wait, read] = [duration(short.first_token_ms), duration(long.read_ms)];
  if (overtook) return `The short question overtook: it got its first token in ${wait}, during a read of ${read}.`;
  return (
    `The short question did not overtake: its first token took ${wait}, and came after the long read of ${read} had ended. ` +
    "That happens if the read is nearly over, if no slot is free, or if give_way_ratio is low."
  );
}

function streamStory({ finish_reason, usage }) {
  const ending = finish_reason === "cancelled" ? "until the demo stopped it" : "and ran out of room before the demo ended";
  return `The stream made ${plural(usage.completion_tokens, "token")}, ${ending}.`;
}

// `stopped` is an AbortSignal.
export async function runDemo(tell, stopped) {
  if (server.state.slots < 2) return tell("The demo needs a server with two slots or more.");
  const requests = [];
  const cancelAll = () => requests.forEach((request) => request.cancel());
  stopped.onabort = cancelAll;
  const start = (label, fields) => {
    stopped.throwIfAborted();
    requests.push(new DemoRequest(label, fields));
    return requests.at(-1);
  };
  const story = await play(start, tell).catch((error) => `The demo failed: ${error.message}.`);
  cancelAll();
  tell(stopped.aborted ? "The demo was stopped." : story);
}
