"""`bonsai chat`."""

import argparse
import signal
import sys
from collections.abc import AsyncIterator, Callable
from typing import Any

import trio
from prompt_toolkit import PromptSession

from bonsai.cli.terminal import as_text, request_from, set_up, show
from bonsai.engine.engine import Engine, open_engine
from bonsai.engine.events import Done, Failed, Progress, Token
from bonsai.engine.job import Job
from bonsai.engine.loading import Loaded, load
from bonsai.errors import BonsaiError

_HELP = "Ctrl-C stops a reply. /retry asks again, /new starts afresh, and /exit or Ctrl-D leaves.\n"
_CLEAR_LINE = "\r\x1b[K"


def main(arguments: argparse.Namespace) -> None:
    config = set_up(arguments)
    request_from(arguments, prompt="")  # a bad flag should not wait for the model to load
    trio.run(_chat, load(config), arguments)


def _line_reader() -> Callable[[], str]:
    """What it returns blocks, and gives /exit at the end of the input."""
    if not sys.stdin.isatty():
        return lambda: as_text(sys.stdin.buffer.readline()) or "/exit"
    session = PromptSession[str]("\n> ")

    def read() -> str:
        try:
            return session.prompt(handle_sigint=False)
        except KeyboardInterrupt:
            return ""
        except EOFError:
            return "/exit"

    return read


def _note(text: str) -> None:
    show(text, sys.stderr, dim=True)


async def _chat(loaded: Loaded, arguments: argparse.Namespace) -> None:
    read_line = _line_reader()
    turns: list[dict[str, Any]] = []
    asked = turns  # ends with the last question, even if that got no reply
    async with open_engine(loaded) as engine:
        _note(f"{loaded.name} on {loaded.device}. {_HELP}")
        while True:
            line = await trio.to_thread.run_sync(read_line, abandon_on_cancel=True)
            match line.strip():
                case "/exit" | "/quit":
                    return
                case "/new":
                    turns = asked = []
                case "/retry" if asked:
                    turns = await _take_turn(engine, arguments, asked) or turns
                case "/help" | "/retry":
                    _note(_HELP)
                case text if text:
                    asked = [*turns, {"role": "user", "content": line.rstrip()}]
                    turns = await _take_turn(engine, arguments, asked) or turns


async def _take_turn(
    engine: Engine, arguments: argparse.Namespace, turns: list[dict[str, Any]]
) -> list[dict[str, Any]] | None:
    """The turns with the reply after them; None if there was none."""
    job = engine.submit(request_from(arguments, turns=turns))
    with trio.open_signal_receiver(signal.SIGINT) as interrupts:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_cancel_at, interrupts, job)
            said = await _show_reply(job)
            nursery.cancel_scope.cancel()
    if not said:
        return None
    reply = {"content": said.get("content", ""), "reasoning_content": said.get("reasoning")}
    return [*turns, {"role": "assistant", **reply}]


async def _cancel_at(interrupts: AsyncIterator[int], job: Job) -> None:
    await anext(interrupts)
    job.cancel()


async def _show_reply(job: Job) -> dict[str, str]:
    """Returns its text, by channel."""
    said: dict[str, str] = {}
    async for event in job:
        if sys.stderr.isatty() and not said:
            sys.stderr.write(_CLEAR_LINE)
            if isinstance(event, Progress):
                _note(f"reading {event.read:,} of {event.total:,} tokens")
            sys.stderr.flush()
        if isinstance(event, Token):
            reasoning = event.channel == "reasoning"
            if said and event.channel not in said:
                _note("\n")
            show(event.text, sys.stderr if reasoning else sys.stdout, dim=reasoning)
            said[event.channel] = said.get(event.channel, "") + event.text
        elif isinstance(event, Done):
            show("\n", sys.stdout)
            _note(_summary(event))
        elif isinstance(event, Failed):
            if event.code == "internal":
                raise BonsaiError(event.message)
            advice = "; /new starts afresh" if event.code == "context_length_exceeded" else ""
            show(f"bonsai: {event.message}{advice}\n", sys.stderr)
    return said


def _summary(done: Done) -> str:
    ending = {"cancelled": "stopped; ", "length": "cut off at the token limit; "}.get(done.finish_reason, "")
    usage, timings = done.usage, done.timings
    return (
        f"[{ending}{usage.prompt_tokens_details.cached_tokens:,} of {usage.prompt_tokens:,} tokens cached, "
        f"first in {timings.first_token_ms / 1000:.1f} s, {timings.tokens_per_second:.1f} tokens/s]\n"
    )
