"""JSON as clients send it."""

from typing import Any

import orjson

from bonsai.errors import BadRequestError

# Parsing holds the interpreter, and so every stream, for as long as there are containers to make.
_MOST_BRACKETS = 200_000


def json_object(data: str | bytes) -> dict[str, Any]:
    raw = data.encode() if isinstance(data, str) else data
    if raw.count(b"{") + raw.count(b"[") > _MOST_BRACKETS:
        raise BadRequestError(f"the JSON has over {_MOST_BRACKETS:,} opening brackets")
    try:
        value = orjson.loads(raw)
    except orjson.JSONDecodeError as error:
        raise BadRequestError(f"not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise BadRequestError("a JSON object is needed")
    return value
