"""The `bonsai` command. It imports next to nothing until it knows what to run."""

import argparse
import importlib
import os
import sys
from contextlib import suppress
from importlib import metadata
from typing import NoReturn

from bonsai.errors import BonsaiError, first_cause


def _add_reply_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--system", help="the system prompt")
    add("--no-thinking", action="store_true", help="answer without reasoning first")
    add(
        "--reasoning-effort",
        choices=("low", "medium", "high"),
        help="for Bonsai 2 and later (default: the model's own)",
    )
    add("--max-tokens", type=int, help="the longest reply (default: to the end of the context)")
    for name, kind in (("temperature", float), ("top-k", int), ("top-p", float), ("min-p", float)):
        add(f"--{name}", type=kind, help="(default: the model's own)")
    add("--seed", type=int, help="makes the reply repeatable")
    add("--stop", action="append", help="text that ends the reply; may be given again")
    add("--ignore-eos", action="store_true", help="go on past the model's end of turn")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bonsai",
        description="Serve Bonsai models on any OpenCL device or CPU.",
        epilog="examples:\n  bonsai serve --model starter\n  bonsai chat --help",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=metadata.version("bonsai-opencl"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *examples: str, loads: bool = True) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name,
            help=summary,
            description=summary.capitalize() + ".",
            epilog="examples:\n" + "\n".join(f"  bonsai {name} {example}".rstrip() for example in examples),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if loads:
            added.add_argument(
                "--model", help="a path, owner/name[:PACKING] or a short name (default: bonsai-27b)"
            )
            added.add_argument("--config", help="a settings file (default: ./config.yaml, if there is one)")
            added.add_argument(
                "--device",
                help="an index from `bonsai doctor`, or 0,1 to split the layers (default: the best)",
            )
            added.add_argument("--kernels", help="a kernel set from `bonsai doctor` (default: the fastest)")
            added.add_argument(
                "--context", help="the most tokens in a prompt and its reply (default: what fits)"
            )
            added.add_argument("--kv-type", help="f16, q8 or q4; fewer bits fit more context (default: f16)")
            added.add_argument("--slots", help="requests served at once (default: what fits)")
        return added

    serve = command(
        "serve", "start the server", "--model starter", "--model ./Bonsai-27B-Q1_0.gguf --port 9000"
    )
    serve.add_argument("--host", help="the address to listen on (default: 127.0.0.1)")
    serve.add_argument("--port", help="the port to listen on (default: 8000)")
    serve.add_argument("--api-key", help="require this key; BONSAI_API_KEY keeps it out of process lists")
    serve.add_argument(
        "--open-access", action="store_true", default=None, help="listen beyond loopback with no key"
    )
    serve.add_argument("--aliases", help="other names for the model, with commas between; '*' accepts any")
    serve.add_argument("--cache-dir", help="keep the prefix cache in this folder, to survive a restart")

    run = command(
        "run",
        "answer one prompt",
        '--model starter "Why is the sky blue?"',
        '"Sum this up:" - < notes.txt > summary.txt',
        '--raw "Once upon a"',
    )
    run.add_argument(
        "prompt", nargs="*", help="the question; - stands for standard input, which is the default"
    )
    run.add_argument("--raw", action="store_true", help="continue the text, with no chat template")
    _add_reply_flags(run)

    chat = command("chat", "chat in the terminal", "--model starter", '--system "Be brief." --no-thinking')
    _add_reply_flags(chat)

    bench = command(
        "bench",
        "measure prefill and decode speed",
        "--model starter",
        "--prompt-tokens 512 --json",
        "--profile",
    )
    bench.add_argument("--prompt-tokens", type=int, default=256, help="tokens to read (default: 256)")
    bench.add_argument("--decode-tokens", type=int, default=32, help="tokens to decode (default: 32)")
    bench.add_argument("--repeats", type=int, default=3, help="rounds; the best counts (default: 3)")
    bench.add_argument(
        "--tune", action="store_true", help="first find the GPU's best tile shapes, and remember them"
    )
    bench.add_argument("--profile", action="store_true", help="also give the time by kernel and host step")
    bench.add_argument("--json", action="store_true", help="print JSON")

    command("doctor", "list the devices, and test the kernels that each would get", "", loads=False)
    return parser


def _leave(status: int) -> NoReturn:
    """Skip Python's teardown, which would wait for a download or a device that may never finish."""
    with suppress(OSError):  # a full disk
        sys.stderr.flush()
    os._exit(status)


def main() -> None:
    arguments = _parser().parse_args()
    try:
        importlib.import_module(f"bonsai.cli.{arguments.command}").main(arguments)
        sys.stdout.flush()
    except BaseException as error:
        match cause := first_cause(error):
            case BonsaiError():
                print(f"bonsai: {cause}", file=sys.stderr)
                _leave(1)
            case KeyboardInterrupt():
                _leave(130)
            case BrokenPipeError():
                _leave(141)
        raise
    _leave(0)
