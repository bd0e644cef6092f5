"""Writes a conversation as a model expects it, by the model's own template."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from vkinfer.core.errors import InputError, ModelError
from vkinfer.generation.folder import Folder

Message = Mapping[str, Any]


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(reason: object) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {reason}")


def _to_json(item: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(item, ensure_ascii=ensure_ascii, **options)


class Chat:
    """A template is code from the model's author, so it runs in Jinja's sandbox."""

    def __init__(self, folder: Folder) -> None:
        self._path = folder.path
        settings = folder.settings("special_tokens_map.json") | folder.settings("tokenizer_config.json")
        named = {name: token for name, token in settings.items() if name.endswith("_token")}
        contents = {name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()}
        self.special_tokens = {name: token for name, token in contents.items() if isinstance(token, str)}
        source = folder.text("chat_template.jinja") or (settings | folder.settings("chat_template.json")).get(
            "chat_template"
        )
        if isinstance(source, list):
            defaults = (entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default")
            source = next(defaults, {}).get("template")
        self._source = source

    @property
    def has_template(self) -> bool:
        return bool(self._source)

    def write(self, messages: Sequence[Message]) -> str:
        """Return the conversation up to where the assistant's answer starts."""
        if not self.has_template:
            raise InputError(f"{self._path} has no chat template, so the prompt must be text and not messages")
        try:
            return self._template.render(self.special_tokens, messages=messages, add_generation_prompt=True)
        except InputError:
            raise
        except Exception as error:  # noqa: BLE001 (a template can raise anything)
            raise ModelError(f"the chat template in {self._path} failed: {type(error).__name__}: {error}") from None

    @cached_property
    def _template(self) -> Template:
        extensions = [_Generation, loopcontrols]
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        environment.filters["tojson"] = _to_json
        names = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        return environment.from_string(str(self._source), names | {"tools": None, "documents": None})
