"""Draw what a running server's scheduler does with a stream, a long prompt and a short one.

python -m tools.timeline ws://127.0.0.1:8000/ws timeline.png
"""

import argparse
from pathlib import Path
from typing import Any

import orjson
import trio
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from websockets.trio.client import connect

from tools.load.scenarios import Load, run_load

_COLOURS = {"waiting": "#dddddd", "reading": "#d9822b", "decoding": "#2b7bba", "riding in a read": "#a9cdea"}


async def _watch(url: str) -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = []
    async with connect(url, proxy=None, max_queue=None) as socket:
        await socket.send('{"type": "watch"}')
        await run_load(url, Load("long-beside-short", clients=1))
        while sum(entry["event"] == "ended" for entry in entries) < 3:
            entries.append(orjson.loads(await socket.recv()))
    return entries


def _draw(entries: list[dict[str, Any]], path: Path) -> None:
    queued = {entry["request"]: entry for entry in entries if entry["event"] == "queued"}
    lanes, origin = list(queued), entries[0]["at_ms"]
    figure = Figure(figsize=(10, 2.5), layout="constrained")
    axes = figure.subplots()

    def bar(request: int, kind: str, end_ms: float, length_ms: float) -> None:
        span = (end_ms - length_ms - origin) / 1000, length_ms / 1000
        edge = 0.8 if kind == "reading" else 0
        place = lanes.index(request) - 0.3, 0.6
        axes.broken_barh([span], place, facecolor=_COLOURS[kind], edgecolor="white", linewidth=edge)

    for entry in entries:
        if entry["event"] == "ended":
            bar(
                entry["request"],
                "waiting",
                entry["at_ms"],
                entry["at_ms"] - queued[entry["request"]]["at_ms"],
            )
    for entry in entries:
        if entry["event"] == "read":
            bar(entry["request"], "reading", entry["at_ms"], entry["ms"])
        for key, kind in (("riders", "riding in a read"), ("requests", "decoding")):
            for request in entry.get(key, ()):
                bar(request, kind, entry["at_ms"], entry["ms"])
    names = zip(("stream", "long", "short"), queued.values(), strict=True)
    axes.set_yticks(range(len(lanes)), [f"{name}\n{entry['total']:,} tokens" for name, entry in names])
    axes.set(xlabel="seconds", xlim=(0, None))
    axes.invert_yaxis()
    handles = [Patch(color=colour, label=kind) for kind, colour in _COLOURS.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles), frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="of an otherwise idle server")
    parser.add_argument("picture", type=Path)
    given = parser.parse_args()
    _draw(trio.run(_watch, given.url), given.picture)


if __name__ == "__main__":
    main()
