"""An OpenCL server for the Bonsai models. The names here are its Python API; all else is internal.

Imports point down this list, never up: cli, server, api, engine, schedule, cache, device, text, weights.
"""

import importlib
from typing import TYPE_CHECKING, Any

from bonsai.errors import (
    BadRequestError,
    BonsaiError,
    InternalError,
    NotStartedError,
    OverloadedError,
    RequestTimeoutError,
    UnknownModelError,
)

if TYPE_CHECKING:
    from bonsai.api import AsyncBonsai, Bonsai, open_bonsai
    from bonsai.engine.events import Done, Token, ToolCall
    from bonsai.engine.reply import Choice, Reply

__all__ = [
    "AsyncBonsai", "BadRequestError", "Bonsai", "BonsaiError", "Choice", "Done", "InternalError",
    "NotStartedError", "OverloadedError", "Reply", "RequestTimeoutError", "Token", "ToolCall",
    "UnknownModelError", "open_bonsai",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """The rest is imported when it is first used, so that `bonsai --help` answers at once."""
    for module in ("api", "engine.reply") if name in __all__ else ():
        if found := getattr(importlib.import_module(f"bonsai.{module}"), name, None):
            return found
    raise AttributeError(f"module 'bonsai' has no attribute {name!r}")
