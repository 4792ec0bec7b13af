"""JSON as clients send it."""

from typing import Any

import orjson

from bonsai.errors import BadRequestError


def json_object(data: str | bytes) -> dict[str, Any]:
    try:
        value = orjson.loads(data)
    except orjson.JSONDecodeError as error:
        raise BadRequestError(f"not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise BadRequestError("a JSON object is needed")
    return value
