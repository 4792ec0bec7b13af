"""From messages to token ids, through the model file's own chat template."""

import math
import re
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

import jinja2

from bonsai.errors import BadRequestError, ModelFileError
from bonsai.text.chat import Message, normalize_messages, template_effort, with_tools_as_text
from bonsai.text.sandbox import SandboxedTemplate
from bonsai.text.tokenizer import Tokenizer, any_of, check_length, join_ids
from bonsai.weights.model import Model


def image_of_token(token: int) -> int | None:
    """The index that was given to `image_marker`, if the token is such a marker's."""
    return ~token if token < 0 else None


def supports_tools(source: str) -> bool:
    return "tools" in source


def reasons(source: str) -> bool:
    return "<think>" in source


class ChatTemplate:
    """Renders and tokenizes a chat, without letting a message inject control tokens.

    Control tokens in the template's source are replaced by placeholders that hold a random secret, and
    only placeholders become control ids. So a message that spells <|im_end|> cannot end its turn,
    however the template joins strings.
    """

    def __init__(self, model: Model, tokenizer: Tokenizer) -> None:
        source = model.vocabulary.chat_template or ""
        self.xml_calls = "<function=" in source  # otherwise the model writes tool calls as JSON
        self._supports_tools = supports_tools(source)
        self._reasons = reasons(source)
        # SmolVLM's turns are "Assistant: text", where the model writes the space itself.
        self._spaces_roles = "'Assistant:'" in source
        self._tokenizer = tokenizer
        self._secret = secrets.token_hex(16)
        self._next_question = f"{self._secret}?"
        self._any_placeholder = re.compile(rf"<{self._secret}:(-?\d+)>")
        self._any_stand_in = re.compile(rf"<tool_response>{self._secret}-(\d+)</tool_response>")
        self._template = self._compile(source, model) if source else None

    def encode(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Any] = (),
        effort: str | None = None,
        continuing: bool = False,
        history_only: bool = False,
        limit: float = math.inf,
        **switches: bool | None,
    ) -> list[int]:
        """The prompt for the assistant's next turn. `switches` are template variables; None is unset.

        With `continuing`, a last message from the assistant is the start of that turn.
        With `history_only`, it is only the part of the next prompt that comes before a new question.
        A result of more than `limit` ids may be incomplete.
        """
        if self._template is None:
            raise BadRequestError("this model has no chat template; send a prompt instead")
        check_length(sum(len(message["content"]) for message in messages))  # before any of it is copied
        chat = normalize_messages(messages)
        reply_start = ""
        if continuing and chat[-1]["role"] == "assistant":
            reply_start = chat.pop()["content"]
        if history_only:
            chat.append({"role": "user", "content": self._next_question})
        replies = [message for message in chat if message["role"] == "assistant"]
        if self._spaces_roles:
            for reply in replies:
                reply["content"] = reply["content"].removeprefix(" ")
            reply_start = reply_start and " " + reply_start.removeprefix(" ")
        if not self._supports_tools:
            chat = with_tools_as_text(chat, tools)

        variables = {
            **switches,
            "tools": list(tools) or None,
            "reasoning_effort": effort and template_effort(effort),
        }
        given = {name: value for name, value in variables.items() if value is not None}
        text = self._render(self._template, chat, given)
        if switches.get("preserve_thinking") and self._reasons:
            text = self._with_all_reasoning(text, replies)
        if self._spaces_roles:  # given a list of parts, the template writes no space before an image
            text = text.replace(f"User: <{self._secret}:-", f"User:<{self._secret}:-")
        if history_only:
            text = self._before_next_question(text)
        text += reply_start
        check_length(len(text))
        return join_ids(self._runs(text), limit)

    def image_marker(self, index: int) -> str:
        """Text that no client can spell. In a message it becomes one token, for `image_of_token`."""
        return self._placeholder(~index)

    def _placeholder(self, token: int) -> str:
        return f"<{self._secret}:{token}>"

    def _compile(self, source: str, model: Model) -> SandboxedTemplate:
        control = self._tokenizer.control
        source = any_of(control).sub(lambda match: self._placeholder(control[match[0]]), source)
        eos_id = model.vocabulary.eos_id
        try:
            return SandboxedTemplate(source, eos_token="" if eos_id is None else self._placeholder(eos_id))
        except jinja2.TemplateSyntaxError as error:
            cause = f"line {error.lineno} of its chat template: {error.message}"
            raise ModelFileError(model.path, cause) from None
        except (RecursionError, SyntaxError, ValueError) as error:
            raise ModelFileError(model.path, f"its chat template does not compile: {error}") from None

    def _render(self, template: SandboxedTemplate, chat: list[Message], variables: dict[str, Any]) -> str:
        # Templates refuse a system message that is not the first. As a user message it would count as a
        # new question, and the template would drop the reasoning before it. So the template is shown a
        # tool result in its place, and the system message is put back into the rendered text.
        shown = []
        for index, message in enumerate(chat):
            if index > 0 and message["role"] == "system":
                stand_in = f"<tool_response>{self._secret}-{index}</tool_response>"
                shown.append({"role": "user", "content": stand_in})
            else:
                shown.append(message)
        try:
            text = template.render(messages=shown, add_generation_prompt=True, **variables)
        except Exception as error:  # a template is a program, and can fail in any way
            # The client must not learn the secret.
            cause = self._any_placeholder.sub("", str(error)).replace(self._secret, "")[:300]
            raise BadRequestError(f"the model's chat template refused the messages: {cause}") from None
        # The split alternates between text and the index of a system message.
        parts = self._any_stand_in.split(text)
        for at in range(1, len(parts), 2):
            parts[at] = chat[int(parts[at])]["content"].strip()
            if parts[at - 1].endswith("user\n"):  # unless the template has its own way of naming roles
                parts[at - 1] = parts[at - 1].removesuffix("user\n") + "system\n"
        return "".join(parts)

    def _with_all_reasoning(self, text: str, replies: list[Message]) -> str:
        """Put back the think blocks that the template has dropped. Many do not know `preserve_thinking`."""
        im_start = self._tokenizer.control.get("<|im_start|>")
        if im_start is None:
            return text
        header = self._placeholder(im_start) + "assistant\n"
        before, *turns = text.split(header)
        for index, reply in enumerate(replies[: len(turns) - 1]):  # the last turn is the one to come
            if not turns[index].startswith("<think>"):
                reasoning = reply.get("reasoning_content", "").strip()
                turns[index] = f"<think>\n{reasoning}\n</think>\n\n{turns[index]}"
        return header.join([before, *turns])

    def _before_next_question(self, text: str) -> str:
        """Cut at a control token, as what follows one cannot change how the text before it is tokenized."""
        before = text.partition(self._next_question)[0]
        return before[: max(before.rfind(f"<{self._secret}:"), 0)]

    def _runs(self, text: str) -> Iterator[list[int]]:
        # The split alternates between plain text and a placeholder's token id.
        for index, part in enumerate(self._any_placeholder.split(text)):
            if index % 2:
                yield [int(part)]
            else:
                yield from self._tokenizer.runs(part, control=False)
