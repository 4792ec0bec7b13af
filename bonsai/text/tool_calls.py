"""Finding tool calls in a reply, and typing their arguments by the tools' schemas.

The hybrids write a call as XML, and the small dense models as JSON:

    <tool_call>                <tool_call>
    <function=NAME>            {"name": "NAME", "arguments": {"KEY": "VALUE"}}
    <parameter=KEY>            </tool_call>
    VALUE
    </parameter>
    </function>
    </tool_call>
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import Any

from bonsai.text.scan import split_at

Schemas = Mapping[str, Mapping[str, Any]]  # each tool's parameters, by its name
OPEN, CLOSE = "<tool_call>\n", "</tool_call>"
_OPENINGS = OPEN, OPEN.strip(), OPEN.replace("\n", " \n")
_PARAMETER, _END = "<parameter=", "</function>"
_VALUE_ENDS, _AFTER_VALUE = ["\n</parameter>", "</parameter>"], [_PARAMETER, _END, CLOSE]
_JSON_END = re.compile(r"\n</tool_call>|(?<=\})</tool_call>(?=\s*<tool_call>)")
_JSON_TYPES = {dict: "object", list: "array", bool: "boolean", int: "integer", float: "number", str: "string"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates spell them in the history


@dataclass(frozen=True)
class CallPart:
    """The parts of a call's `arguments` join up to one JSON object."""

    name: str
    arguments: str
    last: bool = False


def referred(schema: Mapping[str, Any], root: Mapping[str, Any]) -> dict[str, Any] | None:
    """What the schema's `$ref` points to."""
    if not isinstance(reference := schema.get("$ref"), str):
        return None
    target: Any = root
    for key in reference.split("/")[1:]:
        target = target.get(key) if isinstance(target, Mapping) else None
    return target if isinstance(target, dict) else None


def types_of(schema: Any, root: Mapping[str, Any], depth: int = 0) -> set[str]:
    """The JSON types that a schema allows; none if it does not say."""
    if not isinstance(schema, dict) or depth > 3:
        return set()
    stated = schema.get("type", [])
    types = {each for each in (stated if isinstance(stated, list) else [stated]) if isinstance(each, str)}
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not types and isinstance(values, list):
        types = {_JSON_TYPES.get(type(value), "null") for value in values}
    inner = [
        each
        for key in ("anyOf", "oneOf", "allOf")
        if isinstance(schema.get(key), list)
        for each in schema[key]
    ]
    inner.append(referred(schema, root))
    return types.union(*(types_of(each, root, depth + 1) for each in inner[-12:]))


def _as_json(text: str, types: set[str]) -> str:
    """Text that is no value of the types stays a string, for the client to judge."""
    with suppress(ValueError, RecursionError):
        value = json.loads(_PYTHON_WORDS.get(text.strip(), text))
        kind = _JSON_TYPES.get(type(value), "null")
        if "string" not in types or (
            kind != "string" and (kind in types or (kind == "integer" and "number" in types))
        ):
            return _strict_json(value)
    return _strict_json(text)


def _strict_json(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    text.encode()  # refuses half of a surrogate pair
    return text


def _fence_after(fence: str, line: str) -> str:
    if fence:
        return "" if line.rstrip().endswith(fence) else fence
    opening = re.fullmatch(r"\s*(`{3,})[^`]*", line)
    return opening[1] if opening else ""


class CallParser:
    """Turns text into prose and parts of calls. Joined up, they do not depend on how the text was split."""

    def __init__(self, tools: Schemas) -> None:
        self._tools = tools
        bodies = [*(f"<function={name}>" for name in tools), "{"] if tools else []
        self._openers = [tag + body for tag in _OPENINGS for body in bodies]
        self._state: Callable[[CallParser], bool] = CallParser._prose
        self._text = ""
        self._out: list[str | CallPart] = []
        self._line, self._fence = "", ""  # of the prose: its last line, and the code fence open before that
        self._kept = ""  # of a value that can be typed only at its end
        self._after_call = False
        self._name = ""
        self._keys = 0
        self._types: set[str] = set()
        self._lead = ""  # what came before a JSON call's brace, in case it turns out to be none

    @property
    def in_call(self) -> bool:
        return self._state is not CallParser._prose

    @property
    def pending(self) -> str:
        return self._text

    def feed(self, more: str) -> list[str | CallPart]:
        self._text += more
        while self._state(self):
            pass
        out, self._out = self._out, []
        return [each for each in out if each]

    def finish(self, cut_off: bool) -> list[str | CallPart]:
        """An open call is closed if the model ended its turn there, but not if it was cut off."""
        if self._state is CallParser._json:
            name = re.match(r'\{\s*"name":\s*"([^"]*)"', self._text)
            self._end_json(self._text, "", cut_off and bool(name and name[1] in self._tools))
        elif self._state is CallParser._prose:
            self._out.append(self._text)
        elif self._state is not CallParser._closing and not cut_off:
            if self._state in (CallParser._value, CallParser._value_start):
                self._end_value(re.sub(r"\n?</parameter>\s*\Z|\n\Z", "", self._text))
            self._end_call()
        self._text, self._state = "", CallParser._prose
        return self.feed("")

    def _take(self, markers: list[str]) -> tuple[str, str | None]:
        before, marker, self._text = split_at(self._text, markers)
        return before, marker

    def _say(self, prose: str) -> None:
        if self._tools:
            *lines, self._line = (self._line + prose).split("\n")
            self._fence = reduce(_fence_after, lines, self._fence)
        self._after_call &= not prose
        self._out.append(prose)

    def _prose(self) -> bool:
        if self._after_call:
            self._text = self._text.lstrip()
        before, opener = self._take(self._openers)
        # The space before a call is no part of the prose.
        prose = before.rstrip() if self._tools else before
        self._say(prose)
        self._lead = before[len(prose) :]
        if not opener:
            self._text = self._lead + self._text
        elif _fence_after(self._fence, self._line):  # an example
            self._say(self._lead + opener)
        elif opener.endswith("{"):
            self._lead, self._text, self._state = self._lead + opener[:-1], "{" + self._text, CallParser._json
        else:
            self._name, self._keys, self._state = opener.partition("=")[2][:-1], 0, CallParser._between
            self._out.append(CallPart(self._name, "{"))
        return bool(opener)

    def _json(self) -> bool:
        if end := _JSON_END.search(self._text):
            body, self._text, self._state = (
                self._text[: end.start()],
                self._text[end.end() :],
                CallParser._prose,
            )
            self._end_json(body, end[0])
        return bool(end)

    def _end_json(self, body: str, closing: str, cut_off: bool = False) -> None:
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            call = json.loads(body.rstrip().removesuffix(CLOSE), strict=False)
            if call["name"] in self._tools and isinstance(arguments := call.get("arguments", {}), dict):
                self._out.append(CallPart(call["name"], _strict_json(arguments), True))
                self._after_call = True
                return
        self._say("" if cut_off else self._lead + body + closing)

    def _between(self) -> bool:
        if marker := self._take(_AFTER_VALUE)[1]:
            self._follow(marker)
        return bool(marker)

    def _follow(self, marker: str) -> None:
        if marker.endswith(_PARAMETER):
            self._state = CallParser._key
        else:
            self._end_call()
            self._state = CallParser._closing if marker.endswith(_END) else CallParser._prose

    def _end_call(self) -> None:
        self._out.append(CallPart(self._name, "}", True))
        self._after_call = True

    def _key(self) -> bool:
        key, closed, rest = self._text.partition(">")
        if closed:
            schema = self._tools[self._name]
            properties = schema.get("properties") or (referred(schema, schema) or {}).get("properties")
            self._types = types_of(properties.get(key) if isinstance(properties, dict) else None, schema)
            start = ", " * bool(self._keys) + _strict_json(key) + ": " + '"' * (self._types == {"string"})
            self._out.append(CallPart(self._name, start))
            self._text, self._keys, self._state = rest, self._keys + 1, CallParser._value_start
        return bool(closed)

    def _value_start(self) -> bool:
        if started := bool(self._text):
            self._text, self._state = self._text.removeprefix("\n"), CallParser._value
        return started

    def _value(self) -> bool:
        """A value may itself hold the closing tag, so what follows that counts too."""
        value, marker = self._take(_VALUE_ENDS)
        if marker:
            rest = self._text.lstrip()
            if tag := next(filter(rest.startswith, _AFTER_VALUE), None):
                self._end_value(value)
                self._text = rest.removeprefix(tag)
                self._follow(tag)
                return True
            if any(tag.startswith(rest) for tag in _AFTER_VALUE):
                self._text, marker = marker + self._text, None
            else:
                value += marker
        if self._types != {"string"}:
            self._kept += value
        elif value:  # a long string, such as a file, streams as it is written
            self._out.append(CallPart(self._name, _strict_json(value)[1:-1]))
        return bool(marker)

    def _end_value(self, text: str) -> None:
        text, self._kept = self._kept + text, ""
        rest = _strict_json(text)[1:] if self._types == {"string"} else _as_json(text, self._types)
        self._out.append(CallPart(self._name, rest))

    def _closing(self) -> bool:
        self._text = self._text.lstrip()
        if decided := self._text == CLOSE or not CLOSE.startswith(self._text):
            self._text, self._state = self._text.removeprefix(CLOSE), CallParser._prose
        return decided
