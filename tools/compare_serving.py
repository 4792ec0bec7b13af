"""Put the same loads on `bonsai serve` and llama-server, which take turns on one file.

python -m tools.compare_serving path/to/llama-server slice.gguf
"""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from statistics import median

import trio

from bonsai.device.layout import PAGE, page_bytes
from bonsai.weights.open import open_model
from tools.compare import cores, json_from
from tools.load.report import summarize
from tools.load.scenarios import Load, Run, run_load
from tools.servers import BONSAI, running_server

Play = Callable[[Load], Run]
Figures = dict[str, float]


def _figures(run: Run) -> Figures:
    figures: Figures = summarize(run, "")["figures"]
    return figures


def _overtaking(play: Play, seed: int, tokens: int) -> Figures:
    run = play(Load("long-beside-short", clients=1, prompt_tokens=tokens, seed=seed))
    figures = {label: value for label, value in _figures(run).items() if "stall" in label or "%" in label}
    return figures | {f"{each.label} first token, ms": 1000 * each.first_token_s for each in run.records[1:]}


def _lone(play: Play, seed: int, tokens: int) -> Figures:
    run = play(Load("burst", clients=1, prompt_tokens=tokens, reply_tokens=1, seed=seed))
    return {"lone read, tokens/s": tokens / run.records[0].first_token_s}


def _streams(play: Play, seed: int, tokens: int) -> Figures:
    one, eight = (
        _figures(play(Load("burst", clients, prompt_tokens=4, reply_tokens=128, seed=seed + clients)))[
            "throughput, tokens/s"
        ]
        for clients in (1, 8)
    )
    return {"one stream, tokens/s": one, "eight streams, tokens/s": eight, "eight over one": eight / one}


def _agents(play: Play, seed: int, tokens: int) -> Figures:
    figures = _figures(play(Load("agents", clients=3, concurrency=3, prompt_tokens=512, seed=seed)))
    return {f"agents: {label}": figures[label] for label in ("reusable tokens reused, %", "seconds")}


def _hit(play: Play, seed: int, tokens: int) -> Figures:
    load = Load("burst", clients=1, prompt_tokens=4096, reply_tokens=1, seed=seed)
    cold, warm = (1000 * play(load).records[0].first_token_s for _ in range(2))
    return {"4k cold, ms": cold, "4k hit, ms": warm, "4k cold over hit": cold / warm}


CASES = {"overtaking": _overtaking, "streams": _streams, "lone": _lone, "agents": _agents, "hit": _hit}
_CONTEXT, _CHECKPOINT_MIB = 32768, 2048


def _turn(command: list[object], cases: list[str], turn: int, tokens: int) -> Figures:
    def play(load: Load) -> Run:
        run = trio.run(run_load, server.url, load)
        if errors := {record.error for record in run.records} - {None}:
            raise SystemExit(f"{command[0]} failed: {errors}")
        return run

    figures: Figures = {}
    with running_server(command) as server:
        play(Load("burst", clients=1, reply_tokens=2, seed=-1))  # to warm up
        for index, case in enumerate(cases):
            figures |= CASES[case](play, 1000 * turn + 100 * index, tokens)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--prompt-tokens", type=int, default=1536, help="of the long read")
    parser.add_argument("--ours-only", action="store_true")
    given = parser.parse_args()
    # Both get the same KV and the same room for checkpoints.
    os.environ["BONSAI_CHECKPOINT_HOST"] = f"{_CHECKPOINT_MIB}MiB"
    os.environ["BONSAI_CACHE_DEVICE"] = str(_CONTEXT // PAGE * page_bytes(open_model(str(given.model)).shape))
    commands: dict[str, list[object]] = {"bonsai": [*BONSAI, "serve", "--model", given.model]}
    if not given.ours_only:
        options: tuple[object, ...] = (
            "--threads",
            cores(),
            "--parallel",
            8,
            "--kv-unified",
            "--ctx-size",
            _CONTEXT,
        )
        options += "--cache-ram", _CHECKPOINT_MIB
        commands["llama-server"] = [given.llama_server, "--model", given.model, *options]

    results: dict[tuple[str, str], list[float]] = {}
    for turn in range(given.turns):
        for name, command in commands.items():
            figures = _turn(command, given.cases, turn, given.prompt_tokens)
            if name == "bonsai" and "lone" in given.cases:
                bench = json_from(
                    *BONSAI, "bench", "--model", given.model, "--prompt-tokens", given.prompt_tokens,
                    "--decode-tokens", 1, "--repeats", 1, "--json",
                )  # fmt: skip
                figures["lone read over bench"] = (
                    figures["lone read, tokens/s"] / bench["prefill_tokens_per_second"]
                )
            for label, value in figures.items():
                results.setdefault((label, name), []).append(value)
    for (label, name), values in sorted(results.items()):
        print(f"{label:34}{name:14}{median(values):10.2f}  ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()
