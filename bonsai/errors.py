"""Errors whose message is fit to show to a user as it is."""

from pathlib import Path
from typing import Literal

ErrorCode = Literal[
    "bad_request",
    "context_length_exceeded",
    "unknown_model",
    "overloaded",
    "timeout",
    "slow_client",
    "internal",
]


class BonsaiError(Exception):
    """Something that the user can put right, told in one line."""


class ModelFileError(BonsaiError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path}: {cause}")


class KernelError(BonsaiError):
    """A kernel cannot be built for the device, or does not fit it."""


class RequestError(BonsaiError):
    """One request failed; the server goes on."""

    def __init__(self, code: ErrorCode, message: str) -> None:
        super().__init__(message)
        self.code = code
