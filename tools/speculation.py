"""Decode the same requests with drafts and without, taking turns, and check that the replies agree.

python -m tools.speculation editing
python -m tools.speculation scripted --size full --mtp
"""

import argparse
import random
import string
import tempfile
from dataclasses import replace
from itertools import islice, product
from pathlib import Path
from statistics import median

import trio

from bonsai.config import Config
from bonsai.engine.loading import Loaded, load
from bonsai.engine.reply import Reply, gather
from bonsai.engine.request import Request
from bonsai.engine.timeline import Entry
from bonsai.logs import configure_logs
from tools.lent_host import lent_host
from tools.standin import Recipe, write_standin

_SCRIPT = tuple(f" {a}{b}".encode() for a, b in islice(product(string.ascii_lowercase, repeat=2), 60))
_CODE = """```python
def average(values):
    total = 0
    for value in values:
        total += value
    return total / len(values)


def spread(values):
    middle = average(values)
    total = 0
    for value in values:
        total += (value - middle) ** 2
    return (total / len(values)) ** 0.5
```"""
_NOTE = (
    "Water the juniper when the top of the soil feels dry. In summer that may be every day, and in wintr "
    "once a week. Keep it outdoors, where it gets at least five hours of sun. Repot it every two or three "
    "years in early spring, and cut no more than a third of the roots."
)
_RECORD = '{"name": "juniper", "height_cm": 31, "pot": "unglazed oval", "last_repotted": "2024-03-02"}'
_EDITS = {
    "rename a variable": f"Rename `values` to `numbers` in this code, and give all of it back:\n{_CODE}",
    "add docstrings": f"Add a docstring to each function:\n{_CODE}",
    "fix spelling": f"Correct the spelling, and change nothing else:\n{_NOTE}",
    "change a field": f"Set the height to 34 in this JSON:\n{_RECORD}",
    "no edit: a story": "Write a short story about a gardener.",
}


def _editing() -> dict[str, Request]:
    return {
        name: Request.model_validate(
            {"messages": [{"role": "user", "content": text}], "max_tokens": 200, "seed": 1}
        )
        for name, text in _EDITS.items()
    }


def _scripted(loaded: Loaded) -> dict[str, Request]:
    def ids(text: bytes) -> list[int]:
        return loaded.tokenizer.encode(text.decode(), control=False)

    # With a few tokens drawn at random, the look-up always finds a passage, and it is mostly wrong.
    few = range(100, 106)
    noise = random.Random(0).choices(few, k=96)
    chaos = {"logit_bias": dict.fromkeys(few, 100), "top_k": 6, "temperature": 2}
    asked = {
        "a passage repeated": {"prompt": ids(b"\n" + b"".join(_SCRIPT) + b".\n"), "temperature": 0},
        "drafts that fail": {"prompt": noise, **chaos},
    }
    return {
        name: Request.model_validate({**fields, "max_tokens": 60, "seed": 1})
        for name, fields in asked.items()
    }


async def _ask(loaded: Loaded, request: Request, entries: list[Entry]) -> Reply:
    async with lent_host(loaded) as host:
        host.timeline.listeners.append(entries.append)
        return gather("", [event async for event in host.submit(request)])


def _compare(loaded: Loaded, name: str, request: Request, turns: int) -> None:
    ratios = []
    for _ in range(turns):
        entries: list[Entry] = []
        plain = trio.run(_ask, replace(loaded, draft_costs=None), request, entries)
        drafted = trio.run(_ask, loaded, request, entries)
        if drafted.choices != plain.choices:
            raise SystemExit(f"{name}: drafts changed the reply")
        ratios.append(drafted.timings.tokens_per_second / plain.timings.tokens_per_second)
    tried, right = (
        sum(each[key] for each in entries if each["event"] == "drafts") for key in ("tokens", "accepted")
    )
    print(
        f"{name:20}{plain.usage.completion_tokens:4} tokens, {tried:4} drafted, {right:4} accepted: "
        f"{median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f})",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", choices=["editing", "scripted"])
    parser.add_argument("--model", default="starter", help="for editing")
    parser.add_argument("--size", default="slice", choices=["slice", "full"], help="of the scripted stand-in")
    parser.add_argument("--mtp", action="store_true", help="give that stand-in a draft layer")
    parser.add_argument("--turns", type=int, default=3)
    given = parser.parse_args()
    configure_logs("warning")
    with tempfile.TemporaryDirectory(dir=".") as folder:  # /tmp may be in memory
        model = given.model
        if given.case == "scripted":
            model = write_standin(
                Path(folder, "scripted.gguf"), Recipe(given.size, mtp=given.mtp, script=_SCRIPT)
            )
        loaded = load(Config(model=str(model), context=4096, slots=1))
        print(loaded.draft_costs)
        for name, request in (_editing() if given.case == "editing" else _scripted(loaded)).items():
            _compare(loaded, name, request, given.turns)


if __name__ == "__main__":
    main()
