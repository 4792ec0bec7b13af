"""From messages to token ids, through the model file's own chat template."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from bonsai.errors import ModelFileError, RequestError
from bonsai.text.tokenizer import Tokenizer, any_of
from bonsai.weights.model import Model


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, indent: int | None = None, ensure_ascii: bool = False) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which the model never saw in training."""
    return json.dumps(value, indent=indent, ensure_ascii=ensure_ascii)


class ChatTemplate:
    """Only control tokens that the template itself spells become ids.

    They are swapped for unguessable marks in its source, so nothing that a message holds, however
    the template joins it up, can end a turn or start another.
    """

    def __init__(self, model: Model, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        secret = secrets.token_hex(16)
        self._mark = re.compile(rf"<{secret}:(\d+)>")
        self._template = None
        if not (source := model.vocabulary.chat_template):
            return
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        end = model.vocabulary.end
        names = {"raise_exception": _raise_exception, "eos_token": "" if end is None else f"<{secret}:{end}>"}
        marked = any_of(tokenizer.control).sub(
            lambda found: f"<{secret}:{tokenizer.control[found[0]]}>", source
        )
        try:
            self._template = environment.from_string(marked, names)
        except jinja2.TemplateSyntaxError as error:
            raise ModelFileError(
                model.path, f"line {error.lineno} of its chat template: {error.message}"
            ) from None

    def encode(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        if self._template is None:
            raise RequestError("bad_request", "this model has no chat template; send a prompt instead")
        try:
            text = self._template.render(messages=messages, add_generation_prompt=True, **variables)
        except Exception as error:  # a template is a program, and can fail in any way
            cause = self._mark.sub("", str(error))
            raise RequestError(
                "bad_request", f"the model's chat template refused the messages: {cause}"
            ) from None
        ids: list[int] = []
        for index, part in enumerate(self._mark.split(text)):
            ids += [int(part)] if index % 2 else self._tokenizer.encode(part, control=False)
        return ids
