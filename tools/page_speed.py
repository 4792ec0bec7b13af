"""Time the page in Chromium: opening a long chat, scrolling in it, and a reply that streams into it.

python -m tools.page_speed

A frame is late if it comes more than 25 ms after the one before, which at 60 Hz means that one was dropped.
The server is real. Its model is a tiny stand-in, which a grammar holds to a reply with code and maths.
"""

import argparse
import json
import shutil
import statistics
import tempfile
from pathlib import Path

import numpy as np
from playwright.sync_api import Page, sync_playwright

from tools.servers import BONSAI, running_server
from tools.standin import Recipe, write_standin

_QUESTION = "How do I fit a line to data set {n}, and how sure can I be of its slope? Please show the code."
_ANSWER = r"""## Least squares, case {n}

The line $y = a x + b$ that fits best is the one with the **smallest squared error**. For {n} points:

$$
a = \frac{\sum_{i=1}^{{n}} (x_i - \bar x)(y_i - \bar y)}{\sum_{i=1}^{{n}} (x_i - \bar x)^2}
$$

1. Centre the data, so that \(\bar x = 0\). That takes 5~10 ms for a million points.
2. Solve for the slope:
   ```python
   def fit_{n}(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
       # Centring keeps the sums small.
       dx, dy = x - x.mean(), y - y.mean()
       slope = (dx * dy).sum() / (dx**2).sum()
       print(f"slope {slope:.3f} from {len(x)} points")
       return slope, y.mean() - slope * x.mean()
   ```
3. Look at the *residuals* with `plt.plot(x, y - a * x - b)`, since a pattern in them means a poor model.

| Method | Cost | Bears outliers |
|---|---|---|
| least squares | $O(n)$ | no |
| Theil-Sen | $O(n \log n)$ | yes |

"""
# The page sends no grammar, so one is added to its request on the way out.
_HOLD_REPLY_TO = """grammar => {
  const send = WebSocket.prototype.send;
  WebSocket.prototype.send = function (data) {
    const frame = JSON.parse(data);
    const added = frame.type === "generate" ? { grammar, reasoning_effort: "none" } : {};
    send.call(this, JSON.stringify({ ...frame, ...added }));
  };
}"""
# Runs from the start of each load. It looks once more after the last reply is whole, when that is painted.
_TIME_OPENING = """window.opened = (async () => {
  const nextFrame = () => new Promise(requestAnimationFrame);
  const last = "#messages > .assistant:last-child";
  while (!document.querySelector(`${last}:has(.katex):has(.hljs-keyword)`)) await nextFrame();
  await document.fonts.ready;
  await nextFrame();
  return performance.now();
})()"""
_FRAMES_WHILE_SCROLLING = """async () => {
  const times = [];
  while (times.length < 300) {
    times.push(await new Promise(requestAnimationFrame));
    document.getElementById("scroller").scrollBy(0, -60);
  }
  return times;
}"""
_FRAMES_WHILE_STREAMING = """async () => {
  const times = [];
  const last = () => document.getElementById("messages").lastElementChild;
  const earlier = last();
  document.getElementById("composer").requestSubmit();
  while (last() === earlier || last().ariaBusy === "true") {
    times.push(await new Promise(requestAnimationFrame));
  }
  return times;
}"""


def _chat_file(messages: int) -> bytes:
    texts = [("assistant", _ANSWER) if n % 2 else ("user", _QUESTION) for n in range(messages)]
    said = [
        {"id": str(n), "role": role, "content": text.replace("{n}", str(n)), "done": {}}
        for n, (role, text) in enumerate(texts)
    ]
    # The model reads only the last turn, or the run would mostly time the stand-in's prefill.
    chat = {"title": "A long chat", "messages": said, "cutAfter": str(messages - 3)}
    return json.dumps({"format": "bonsai-chats", "version": 2, "chats": [chat]}).encode()


def _import_chat(page: Page, messages: int, folder: Path) -> None:
    path = folder / "chats.json"
    path.write_bytes(_chat_file(messages))
    page.locator("#connection.ready").wait_for()
    page.set_input_files("#import-file", path)
    page.get_by_role("button", name="A long chat", exact=True).click()
    page.locator("#messages > article").nth(messages - 1).wait_for()


def _time_opening(page: Page, runs: int) -> str:
    page.add_init_script(_TIME_OPENING)
    times = []
    for _ in range(runs):
        page.reload()
        times.append(page.evaluate("window.opened"))
    return f"{statistics.median(times):.0f} ms (median of {runs}, from {min(times):.0f} to {max(times):.0f})"


def _time_streaming(page: Page, reply: str) -> str:
    page.locator("#connection.ready").wait_for()
    page.evaluate(_HOLD_REPLY_TO, f"root ::= {json.dumps(reply)}")
    page.fill("#draft", "And the next ones?")
    times = page.evaluate(_FRAMES_WHILE_STREAMING)
    shown = page.locator("#messages > .assistant").last
    if shown.locator("code-block").count() != reply.count("```python"):
        raise RuntimeError(f"the reply did not arrive whole: {shown.inner_text()[-300:]}")
    return f"{_describe_frames(times)}\n  {len(reply):,} characters: {shown.locator('.figures').inner_text()}"


def _describe_frames(times: list[float]) -> str:
    gaps = np.diff(times)
    median, p99 = np.percentile(gaps, [50, 99])
    figures = f"median {median:.1f} ms, p99 {p99:.1f} ms, longest {gaps.max():.1f} ms"
    return f"{len(gaps)} frames, {figures}, {(gaps > 25).mean():.1%} late"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--turns", type=int, default=250, help="questions in the chat, each with its reply")
    parser.add_argument("--sections", type=int, default=8, help="the streamed reply's length, in old replies")
    parser.add_argument("--runs", type=int, default=5, help="how often to open the chat")
    arguments = parser.parse_args()
    if min(arguments.turns, arguments.sections, arguments.runs) < 1:
        parser.error("each number must be at least 1")
    reply = "".join(_ANSWER.replace("{n}", str(n)) for n in range(arguments.sections))
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        folder = Path(name)
        context = len(reply) + 2048  # a token of the stand-in is a byte
        model = write_standin(folder / "tiny.gguf", Recipe(context=context))
        command = [*BONSAI, "serve", "--model", model, "--context", context]
        with (
            running_server(command) as server,
            # With a profile on the disk, as a user has. A private window keeps its database in memory.
            playwright.chromium.launch_persistent_context(
                folder / "profile", executable_path=chromium
            ) as browser,
        ):
            page = browser.new_page()
            page.goto(server.url)
            _import_chat(page, 2 * arguments.turns, folder)
            print(f"Opening {2 * arguments.turns} messages: {_time_opening(page, arguments.runs)}")
            print(f"Streaming: {_time_streaming(page, reply)}")
            print(f"Scrolling up: {_describe_frames(page.evaluate(_FRAMES_WHILE_SCROLLING))}")


if __name__ == "__main__":
    main()
