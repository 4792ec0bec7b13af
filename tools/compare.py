"""Compare `bonsai bench` with a native llama-bench: same file, same cores, taking turns.

python -m tools.compare path/to/llama-bench full.gguf
"""

import argparse
import subprocess
from pathlib import Path
from statistics import median
from typing import Any

import orjson
import psutil

from tools.servers import BONSAI


def cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1


def json_from(*command: object) -> Any:
    done = subprocess.run(list(map(str, command)), capture_output=True)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr.decode(errors='replace')[-2000:]}")
    return orjson.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--prompt-tokens", type=int, default=48)
    parser.add_argument("--decode-tokens", type=int, default=16)
    given = parser.parse_args()
    prompt, decode = given.prompt_tokens, given.decode_tokens

    ratios: dict[str, list[float]] = {"prefill": [], "decode": []}
    for turn in range(1, given.turns + 1):
        ours = json_from(
            *BONSAI, "bench", "--model", given.model, "--kernels", given.kernels, "--context", 4096,
            "--slots", 1, "--prompt-tokens", prompt, "--decode-tokens", decode, "--repeats", 1, "--json",
        )  # fmt: skip
        theirs = json_from(
            given.llama_bench, "-m", given.model, "-t", cores(), "-p", prompt, "-n", decode, "-r", 1,
            "-o", "json",
        )  # fmt: skip
        for phase, result in zip(ratios, theirs, strict=True):
            rate, peer_rate = ours[f"{phase}_tokens_per_second"], result["avg_ts"]
            ratios[phase].append(rate / peer_rate)
            print(f"turn {turn} {phase:8} bonsai {rate:8.2f}  llama.cpp {peer_rate:8.2f} tokens/s")
        over_file = (ours["peak_memory_bytes"] - given.model.stat().st_size) / 1e9
        print(
            f"turn {turn} bonsai loaded in {ours['load_seconds']:.1f} s, peaked at the file's size "
            f"{over_file:+.2f} GB and decoded at {ours['bandwidth_share']:.0%} of the bandwidth",
            flush=True,
        )
    for phase, values in ratios.items():
        print(f"{phase}: {median(values):.2f} times llama.cpp ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()
