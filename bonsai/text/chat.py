"""From a chat as clients send it to one that the model's template takes."""

import json
import math
import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from bonsai.text.tool_calls import CLOSE, OPEN

Message = dict[str, Any]
# It differs in every request, and would make every prompt new from its first line.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:[^\n]*\n*")
_INLINE_REASONING = re.compile(r"\A\s*<think>(.*?)</think>\s*", re.DOTALL)
# Bonsai 2's template takes only these three, and the others take none.
_EFFORTS = {"minimal": "low", "low": "low", "medium": "medium"}


def template_effort(effort: str) -> str:
    return _EFFORTS.get(effort.lower(), "xhigh")


def tidy_messages(messages: Sequence[Message]) -> list[Message]:
    """One system message at the start; later ones stay where they are. There is always a user message."""
    system: list[str] = []
    rest: list[Message] = []
    for message in messages:
        role = {"developer": "system", "function": "tool"}.get(message["role"], message["role"])
        content = _BILLING_LINE.sub("", message["content"]) if role == "system" else message["content"]
        if role == "system" and not rest:
            system.append(content.strip())
        elif role == "assistant" and (inline := _INLINE_REASONING.match(content)):
            rest.append({"reasoning_content": inline[1]} | message | {"content": content[inline.end() :]})
        else:
            rest.append(message | {"role": role, "content": content})
    if not any(message["role"] == "user" for message in rest):
        rest.insert(0, {"role": "user", "content": ""})
    rest = _results_in_order(rest)
    text = "\n\n".join(filter(None, system))
    return [{"role": "system", "content": text}, *rest] if text else rest


def _results_in_order(messages: list[Message]) -> list[Message]:
    """Templates show no ids, so the model pairs calls and results by their order."""
    ordered: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if are_results and ordered:
            calls = reversed(list(enumerate(ordered[-1].get("tool_calls", ()))))
            places = {str(call.get("id")): place for place, call in calls}
            run.sort(key=lambda result: places.get(str(result.get("tool_call_id")), math.inf))
        ordered += run
    return ordered


def with_tools_as_text(messages: list[Message], tools: Sequence[Any]) -> list[Message]:
    """For a template that knows nothing of tools."""

    def call(function: Any) -> str:
        return f"{OPEN}{json.dumps(function, ensure_ascii=False)}\n{CLOSE}"

    result = []
    for message in messages:
        role, text = message["role"], message["content"]
        if role == "tool":
            role, text = "user", f"<tool_response>\n{text}\n</tool_response>"
        calls = (call(each["function"]) for each in message.get("tool_calls", ()))
        result.append({"role": role, "content": "\n".join(filter(None, [text, *calls]))})
    if tools:
        listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        example = call({"name": "...", "arguments": {}})
        advice = f"You can use these tools:\n{listing}\n\nTo use one, write:\n{example}"
        own = result.pop(0)["content"] + "\n\n" if result[0]["role"] == "system" else ""
        result.insert(0, {"role": "system", "content": own + advice})
    return result
