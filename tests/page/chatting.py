"""What the tests of chats share: a page's parts, and what a user does with them."""

import json
import random

from playwright.sync_api import expect

from tests.page.support import ask, wait_until_connected

SCRIPT = (b"Hm", b"</think>", b"One ", b"tree ", b"grows.")
ANSWER = "One tree grows."
TOO_LARGE_TO_STORE = random.Random(0).randbytes(400_000).hex(" ", 4)  # random, as Chromium compresses
# Holds back the frames of replies, so that a test decides how far each has come. The server is the real one.
GATE = """
window.gate = { allowance: Infinity, held: [] };
gate.allow = (tokens) => {
  gate.allowance = tokens;
  while (gate.held.length && gate.allowance > 0) gate.held.shift()();
};
const { set } = Object.getOwnPropertyDescriptor(WebSocket.prototype, "onmessage");
Object.defineProperty(WebSocket.prototype, "onmessage", {
  set(listener) {
    const gated = (event) => {
      const frame = JSON.parse(event.data);
      if (!String(frame.id).startsWith("chat") || frame.type === "timeline") return listener(event);
      gate.held.push(() => {
        if (frame.channel === "content") gate.allowance--;
        if (this.readyState === WebSocket.OPEN) listener(event);
      });
      gate.allow(gate.allowance);
    };
    set.call(this, listener && gated);
  },
});
"""


def open_tab(new_tab, url):
    """It notes its `requests_sent` and `cancels`, and in `prompts` each request's (role, content) pairs."""
    page = new_tab()
    page.prompts, page.requests_sent, page.cancels = [], [], []

    def note(text):
        frame = json.loads(text)
        if frame["type"] == "cancel":
            page.cancels.append(frame)
        if frame["type"] == "generate":
            page.requests_sent.append(frame)
            page.prompts.append([(message["role"], message["content"]) for message in frame["messages"][1:]])

    page.on("websocket", lambda socket: socket.on("framesent", note))
    page.on("dialog", lambda dialog: dialog.accept())
    page.add_init_script(GATE)
    page.goto(url)
    wait_until_connected(page)
    return page


def limit_storage(page, url):
    """Returns a function that lifts the limit. Call it before the first write: Chromium caches the room."""
    page.goto(url + "/health")
    devtools = page.context.new_cdp_session(page)
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": url, "quotaSize": 300_000})
    return lambda: devtools.send("Storage.overrideQuotaForOrigin", {"origin": url})


def reload(page):
    page.reload()
    wait_until_connected(page)


def hold_after(page, tokens):
    page.evaluate("tokens => gate.allow(tokens)", tokens)


def release(page):
    page.evaluate("gate.allow(Infinity)")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def act_on(page, title, action):
    """A chat's buttons show when the mouse is on it."""
    page.get_by_role("button", name=title, exact=True).hover()
    press(page, f"{action} {title}")


def open_greedy_tab(new_tab, url):
    """At temperature 0, a scripted stand-in always gives its script."""
    page = open_tab(new_tab, url)
    set_settings(page, temperature=0)
    return page


def set_settings(page, **values):
    press(page, "Settings")
    for name, value in values.items():
        page.fill(f"dialog [name={name}]", str(value))
    press(page, "Done")


def questions(page):
    return page.locator(".user .text")


def answers(page):
    return page.locator(".assistant .content")


def titles(page):
    return page.locator("#chat-list .opener span")


def wait_until_idle(page):
    expect(page.locator("#stop")).to_be_hidden()


def converse(page, *texts):
    for text in texts:
        ask(page, text)
        expect(questions(page).last).to_have_text(text)
        wait_until_idle(page)


def edit(page, index, text):
    page.locator(".user").nth(index).get_by_role("button", name="Edit").click()
    page.get_by_label("Edit the message").fill(text)
    page.keyboard.press("Enter")


def file(name, data, media_type=""):
    return {"name": name, "mimeType": media_type, "buffer": data}


def attach(page, *files):
    with page.expect_file_chooser() as chooser:
        press(page, "Attach")
    chooser.value.set_files(files)


def expect_attached(page, names):
    expect(page.locator("#attached .attachment span")).to_have_text(names)


def chat_of(*messages, **fields):
    return {"messages": list(messages), **fields}


def file_of(*chats, version=2):
    return {"format": "bonsai-chats", "version": version, "chats": list(chats)}


def exported(page):
    with page.expect_download() as download:
        press(page, "Export all")
    return json.loads(download.value.path().read_bytes())


def import_file(page, content):
    """`content` is the file's bytes, or a value to write as JSON."""
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    page.set_input_files("#import-file", file("chats.json", data, "application/json"))
