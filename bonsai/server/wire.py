"""JSON as clients send it."""

from typing import Any

import orjson

from bonsai.errors import RequestError


def json_object(data: str | bytes) -> dict[str, Any]:
    try:
        value = orjson.loads(data)
    except orjson.JSONDecodeError as error:
        raise RequestError("bad_request", f"not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise RequestError("bad_request", "a JSON object is needed")
    return value
