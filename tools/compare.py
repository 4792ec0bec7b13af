"""Put the same loads on `bonsai serve` and llama-server, which take turns on one file and the same cores.

python -m tools.compare path/to/llama-server slice.gguf
python -m tools.compare path/to/llama-server full.gguf --cases rates --prompt-tokens 48 --reply-tokens 17
python -m tools.compare path/to/llama-server full.gguf --cases start
python -m tools.compare path/to/ik/llama-server full.gguf --ik --cases rates --prompt-tokens 48
"""

import argparse
import os
import subprocess
import time
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median

import orjson
import psutil
import trio

from bonsai.kernels.layout import PAGE
from bonsai.networks.decoder import page_bytes
from bonsai.weights.open import open_model
from tools.load.report import summarize
from tools.load.scenarios import Load, Run, run_load
from tools.servers import BONSAI, Server, cores, running_server

Play = Callable[[Load], Run]
Figures = dict[str, float]


def _figures(run: Run) -> Figures:
    figures: Figures = summarize(run, "")["figures"]
    return figures


def _overtaking(play: Play, seed: int, given: Namespace) -> Figures:
    run = play(Load("long-beside-short", clients=1, prompt_tokens=given.prompt_tokens, seed=seed))
    figures = {label: value for label, value in _figures(run).items() if "stall" in label or "%" in label}
    return figures | {f"{each.label} first token, ms": 1000 * each.first_token_s for each in run.records[1:]}


def _rates(play: Play, seed: int, given: Namespace) -> Figures:
    load = Load("burst", 1, prompt_tokens=given.prompt_tokens, reply_tokens=given.reply_tokens, seed=seed)
    [record] = play(load).records
    return {
        "prefill, tokens/s": given.prompt_tokens / record.first_token_s,
        "decode, tokens/s": (record.completion_tokens - 1) / (record.ended_s - record.token_times_s[0]),
    }


def _streams(play: Play, seed: int, given: Namespace) -> Figures:
    one, eight = (
        _figures(
            play(
                Load("burst", clients, prompt_tokens=4, reply_tokens=given.reply_tokens, seed=seed + clients)
            )
        )["throughput, tokens/s"]
        for clients in (1, 8)
    )
    return {"one stream, tokens/s": one, "eight streams, tokens/s": eight, "eight over one": eight / one}


def _agents(play: Play, seed: int, given: Namespace) -> Figures:
    figures = _figures(play(Load("agents", clients=3, concurrency=3, prompt_tokens=512, seed=seed)))
    return {f"agents: {label}": figures[label] for label in ("reusable tokens reused, %", "seconds")}


def _hit(play: Play, seed: int, given: Namespace) -> Figures:
    load = Load("burst", clients=1, prompt_tokens=4096, reply_tokens=1, seed=seed)
    cold, warm = (1000 * play(load).records[0].first_token_s for _ in range(2))
    return {"4k cold, ms": cold, "4k hit, ms": warm, "4k cold over hit": cold / warm}


CASES = {"rates": _rates, "overtaking": _overtaking, "streams": _streams, "agents": _agents, "hit": _hit}
_START = "start"  # the case that times the server's own start
_SETTLE_S = 5
_CONTEXT, _CHECKPOINT_MIB = 32768, 2048
_PATIENCE_S = 3600  # on an old CPU, the peer reads 8k tokens for a quarter of an hour


def _turn(command: list[object], turn: int, given: Namespace) -> Figures:
    def play(load: Load) -> Run:
        run = trio.run(run_load, server.url, replace(load, timeout_s=_PATIENCE_S))
        if errors := {record.error for record in run.records} - {None}:
            raise SystemExit(f"{command[0]} failed: {errors}")
        return run

    if _START in given.cases:
        _level_the_field(open_model(str(command[command.index("--model") + 1])).path)
    start = time.monotonic()
    with running_server(command) as server:
        figures = {"ready, s": time.monotonic() - start}
        # This request is also the warm-up of the other cases.
        [first] = play(Load("burst", clients=1, prompt_tokens=4, reply_tokens=2, seed=-1)).records
        for index, case in enumerate(given.cases):
            if case == _START:
                figures |= _start(server, figures["ready, s"] + first.first_token_s)
            else:
                figures |= CASES[case](play, 1000 * turn + 100 * index, given)
        status = Path(f"/proc/{server.process.pid}/status").read_text()
    return figures | {"peak memory, GB": int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9}


def _start(server: Server, first_token_s: float) -> Figures:
    """System time is mostly page faults. Reads show that the machine dropped the file from its cache."""
    process = psutil.Process(server.process.pid)
    return {
        "command to first token, s": first_token_s,
        "start: user time, s": process.cpu_times().user,
        "start: system time, s": process.cpu_times().system,
        "start: read from the disk, GB": process.io_counters().read_bytes / 1e9,
    }


def _level_the_field(model: Path) -> None:
    """Each start finds the file in the page cache, and no memory that the last server has only just freed.

    A virtual machine may give freed memory back to its host within seconds, and is then slow to fill it.
    """
    time.sleep(_SETTLE_S)
    with model.open("rb", buffering=0) as file:
        part = bytearray(1 << 20)
        while file.readinto(part):
            pass


def _bench_prefill(given: Namespace) -> float:
    command = *BONSAI, "bench", "--model", given.model, "--prompt-tokens", str(given.prompt_tokens), "--json"
    report = subprocess.run(
        [*command, "--decode-tokens=1", "--repeats=1"], stdout=subprocess.PIPE, check=True
    )
    return float(orjson.loads(report.stdout)["prefill_tokens_per_second"])


def _peer_command(given: Namespace) -> list[object]:
    command = [given.llama_server, "--model", given.peer_model or given.model, "--threads", cores()]
    command += "--ctx-size", _CONTEXT, "--cache-ram", _CHECKPOINT_MIB
    if given.ik:
        # With eight slots its attention aborts on the stand-ins. -rtr repacks the weights at load.
        return [*command, "--parallel", 1, "-rtr"]
    return [*command, "--parallel", 8, "--kv-unified"]


def _arguments() -> Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("llama_server", type=Path)
    parser.add_argument("model", help="BONSAI_* variables set the rest of our side")
    parser.add_argument("--peer-model", help="if llama-server needs another file")
    parser.add_argument("--ik", action="store_true", help="the peer is ik_llama.cpp's, with one slot")
    parser.add_argument("--cases", nargs="+", choices=[*CASES, _START], default=list(CASES))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--prompt-tokens", type=int, default=1536, help="for rates and overtaking")
    parser.add_argument("--reply-tokens", type=int, default=128, help="for rates and streams")
    parser.add_argument("--beside-bench", action="store_true", help="take turns with `bonsai bench` instead")
    return parser.parse_args()


def main() -> None:
    given = _arguments()
    # Both get the same KV and the same room for checkpoints. Random weights may fall into a loop,
    # which drafts would speed up as they would no real text.
    os.environ["BONSAI_CHECKPOINT_HOST"] = f"{_CHECKPOINT_MIB}MiB"
    os.environ["BONSAI_CACHE_DEVICE"] = str(_CONTEXT // PAGE * page_bytes(open_model(given.model).shape))
    os.environ.setdefault("BONSAI_MAX_DRAFT", "0")
    peer = _peer_command(given)
    bonsai: list[object] = [*BONSAI, "serve", "--model", given.model]
    if _START in given.cases:
        with running_server(bonsai):  # the first start, which llama-server has no need of
            pass
    results: dict[tuple[str, str], list[float]] = {}
    for turn in range(given.turns):
        ours = _turn(bonsai, turn, given)
        theirs = (
            {"prefill, tokens/s": _bench_prefill(given)} if given.beside_bench else _turn(peer, turn, given)
        )
        ratios = {label: ours[label] / value for label, value in theirs.items() if value}
        for name, figures in (("bonsai", ours), ("peer", theirs), ("ratio", ratios)):
            for label, value in figures.items():
                results.setdefault((label, name), []).append(value)
    for (label, name), values in sorted(results.items()):
        print(f"{label:36}{name:8}{median(values):10.2f}  ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()
