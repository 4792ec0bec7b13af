"""`bonsai run`: the answer goes to standard output, and all else to standard error."""

import argparse
import sys

import trio

from bonsai.config import load_config
from bonsai.engine.engine import open_engine
from bonsai.engine.events import Done, Failed, Token
from bonsai.engine.loading import Loaded, load
from bonsai.engine.request import Request, parse_request
from bonsai.errors import BonsaiError
from bonsai.logs import configure_logs


def main(arguments: argparse.Namespace) -> None:
    config = load_config(vars(arguments))
    configure_logs("debug" if config.log_level == "debug" else "warning")
    text = _prompt_text(arguments.prompt)
    request = parse_request(
        vars(arguments)
        | {
            "model": None,
            "prompt": text if arguments.raw else None,
            "messages": None if arguments.raw else [{"role": "user", "content": text}],
            "enable_thinking": False if arguments.no_thinking else None,
        }
    )
    # One request needs no room for others, and no cache.
    alone = {"slots": config.slots or 1, "parking": 0, "cache_dir": None, "system_prompts": ()}
    alone |= {"cache_host": 0, "checkpoint_host": 0}
    trio.run(_answer, load(config.model_copy(update=alone)), request)


def _prompt_text(given: str | None) -> str:
    if given is None and sys.stdin.isatty():
        raise BonsaiError('give a prompt, as in: bonsai run "Why is the sky blue?"')
    try:
        text = (sys.stdin.buffer.read() if given is None else given.encode()).decode("utf-8-sig")
    except UnicodeError:
        raise BonsaiError("the prompt is not UTF-8 text") from None
    if not text:
        raise BonsaiError("the prompt is empty")
    return text


async def _answer(loaded: Loaded, request: Request) -> None:
    async with open_engine(loaded) as engine:
        async for event in engine.submit(request):
            if isinstance(event, Failed):
                raise BonsaiError(event.message)
            if isinstance(event, Token | Done):
                stream = (
                    sys.stderr if isinstance(event, Token) and event.channel == "reasoning" else sys.stdout
                )
                stream.buffer.write(event.text.encode() if isinstance(event, Token) else b"\n")
                stream.flush()
