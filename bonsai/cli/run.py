"""`bonsai run`: the answer goes to standard output, and all else to standard error."""

import argparse
import os
import sys

import trio

from bonsai.cli.terminal import as_text, request_from, set_up, show
from bonsai.engine.engine import open_engine
from bonsai.engine.events import Done, Failed, Token
from bonsai.engine.loading import Loaded, load
from bonsai.engine.request import Request
from bonsai.errors import BonsaiError


def main(arguments: argparse.Namespace) -> None:
    config = set_up(arguments).model_copy(update={"cache_dir": None, "cache_host": 0, "checkpoint_host": 0})
    if arguments.raw and arguments.system:
        raise BonsaiError("--system needs the chat template, which --raw leaves out")
    text = _prompt_text(arguments.prompt)
    if arguments.raw:
        request = request_from(arguments, prompt=text)
    else:
        request = request_from(arguments, turns=[{"role": "user", "content": text}])
    trio.run(_answer, load(config), request)


def _prompt_text(words: list[str]) -> str:
    if not words and sys.stdin.isatty():
        raise BonsaiError('give a prompt, as in: bonsai run "Why is the sky blue?"')
    parts = [
        as_text(sys.stdin.buffer.read() if word == "-" else os.fsencode(word)) for word in words or ["-"]
    ]
    if not (text := ("\n\n" if "-" in words else " ").join(parts)):
        raise BonsaiError("the prompt is empty")
    return text


async def _answer(loaded: Loaded, request: Request) -> None:
    answered = cut_off = False
    async with open_engine(loaded) as engine:
        async for event in engine.submit(request):
            if isinstance(event, Failed):
                raise BonsaiError(event.message)
            if isinstance(event, Token):
                reasoning = event.channel == "reasoning"
                show(event.text, sys.stderr if reasoning else sys.stdout, dim=reasoning)
                answered |= not reasoning
            cut_off = isinstance(event, Done) and event.finish_reason == "length"
    if cut_off and not answered:
        raise BonsaiError("the token limit came before the answer; raise --max-tokens or give --no-thinking")
    show("\n", sys.stdout)
    if cut_off:
        show("bonsai: the answer was cut off at the token limit\n", sys.stderr)
