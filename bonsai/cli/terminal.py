"""What `bonsai run` and `bonsai chat` share: a request from flags, and a reply on a terminal."""

import argparse
import io
import re
import sys
from typing import Any, TextIO

from bonsai.config import Config, load_config
from bonsai.engine.request import Request, parse_request
from bonsai.errors import BonsaiError
from bonsai.logs import configure_logs

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def set_up(arguments: argparse.Namespace) -> Config:
    """For one request at a time, with a quiet log."""
    config = load_config(vars(arguments))
    configure_logs("debug" if config.log_level == "debug" else "warning")
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(encoding="utf-8", errors="replace")
    return config.model_copy(update={"slots": config.slots or 1, "parking": 0, "system_prompts": ()})


def request_from(
    arguments: argparse.Namespace, *, turns: list[dict[str, Any]] | None = None, prompt: str | None = None
) -> Request:
    messages = turns and [{"role": "system", "content": arguments.system or ""}, *turns]
    thinking = False if arguments.no_thinking else None
    own = {"model": None, "prompt": prompt, "messages": messages, "enable_thinking": thinking}
    return parse_request(vars(arguments) | own)


def as_text(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeError:
        raise BonsaiError("the prompt is not UTF-8 text") from None


def show(text: str, stream: TextIO, dim: bool = False) -> None:
    """A terminal would obey control characters in a model's text, so there they are left out."""
    if stream.isatty():
        text = _CONTROLS.sub("", text)
        text = f"\x1b[2m{text}\x1b[22m" if dim else text
    stream.write(text)
    stream.flush()
