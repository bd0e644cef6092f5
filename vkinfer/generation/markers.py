"""Tells the markers that a chat template writes from those that a message only spells.

A marker is a token with a meaning of its own, such as the end of a turn. The conversation is written a second time with
the messages' share of every marker masked. The markers that are left are the template's, however it cut and joined the
messages' text. The masked conversation is only looked at, and never reaches the model.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from vkinfer.core.errors import Error, InputError
from vkinfer.generation.chat import Chat, Message

_MASK = "~"
_PUNCTUATION = re.compile(rf"""[^\w\s"'\\{_MASK}]""")
"""Without what JSON escapes, since the masked text must be as long as the real one."""


class Markers:
    """The special tokens, and those of the other `added` tokens that the template writes."""

    def __init__(self, chat: Chat, special: Collection[str], added: Collection[str]) -> None:
        self._chat, self._special, self._added = chat, special, added

    @cached_property
    def tokens(self) -> frozenset[str]:
        """Found with the first conversation, so that a broken template does not get in the way of raw text."""
        chat = self._chat
        written = "\0".join([*chat.literals, *chat.special_tokens.values(), *chat.samples()])
        return frozenset(
            [*self._special, *(token for token in self._added if token in written and not _is_prose(token))]
        )

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return _any_of(self.tokens)

    @cached_property
    def _masking(self) -> dict[int, str]:
        characters = (_PUNCTUATION.findall(token) or token.strip()[:1] for token in self.tokens)
        return {ord(character): _MASK for found in characters for character in found}

    def split(self, messages: Sequence[Message]) -> list[str]:
        """Return the conversation in pieces: text, one of the template's markers, text, and so on."""
        now = datetime.now()  # A template may write the time, which must not change between the two.
        text = self._chat.write(messages, now)
        pieces, end = [], 0
        for marker in self._templates_own(messages, now, text):
            pieces += [text[end : marker.start()], marker[0]]
            end = marker.end()
        return [*pieces, text[end:]]

    def _templates_own(self, messages: Sequence[Message], now: datetime, text: str) -> Iterable[re.Match[str]]:
        masked = self._write_masked(messages, now, ())
        if masked is not None and self._pattern.findall(masked) == self._pattern.findall(text):
            return self._pattern.finditer(text)
        wanted = text.translate(self._masking)

        def lines_up(other: str | None) -> bool:
            return other is not None and other.translate(self._masking) == wanted

        if not lines_up(masked):
            # The template cuts the messages at some text, as one that drops earlier reasoning does at </think>.
            # Spare all of its literals, and then mask again those that make no difference.
            literals = [literal for literal in self._chat.literals if literal.translate(self._masking) != literal]
            spared = sorted(
                {(each["role"], literal) for each in messages for literal in literals if literal in each["content"]}
            )
            masked = self._write_masked(messages, now, spared)
            if not lines_up(masked):
                raise InputError(
                    "a message spells a special token, and the model's chat template rewrites the message so that "
                    "this cannot be told from the template's own tokens: take the token out of the message"
                )
            for pair in list(spared):
                fewer = [other for other in spared if other != pair]
                if lines_up(attempt := self._write_masked(messages, now, fewer)):
                    spared, masked = fewer, attempt
        assert masked is not None
        return [marker for marker in self._pattern.finditer(masked) if text.startswith(marker[0], marker.start())]

    def _write_masked(
        self, messages: Sequence[Message], now: datetime, spared: Collection[tuple[str, str]]
    ) -> str | None:
        """`spared` pairs a role with text that stays as it is in that role's messages."""

        def masking_for(role: str) -> Callable[[str], str]:
            pattern = _any_of(literal for owner, literal in spared if owner == role)

            def mask(text: str) -> str:
                if text in self._chat.fields and text not in self.tokens:
                    return text
                parts = pattern.split(text)
                parts[::2] = [part.translate(self._masking) for part in parts[::2]]
                return "".join(parts)

            return mask

        masks = {role: masking_for(role) for role in {message["role"] for message in messages}}
        try:
            return self._chat.write([_masked(message, masks[message["role"]]) for message in messages], now)
        except (Error, RecursionError):
            return None


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Match the longest of the texts, as one group. With no texts, match nothing."""
    choices = "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
    return re.compile(f"({choices or '(?!)'})")


def _is_prose(token: str) -> bool:
    """Whether an added token is a space, a sign or a word, which a template may write without marking anything."""
    word = token.strip()
    return len(word) < 2 or (word.isalnum() and not word.isupper())


def _masked(item: Any, mask: Callable[[str], str]) -> Any:
    if isinstance(item, str):
        masked = _MaskedText(mask(item))
        masked.real = item
        return masked
    if isinstance(item, Mapping):
        return {_masked(key, mask): _masked(value, mask) for key, value in item.items()}
    if type(item) in (list, tuple, set):
        return type(item)(_masked(each, mask) for each in item)
    return item if item is None or isinstance(item, int | float) else _MaskedObject(item, mask)


class _MaskedText(str):
    """Answers a template's questions as the real text does, so that the template takes the same branches."""

    __slots__ = ("real",)
    real: str

    def __contains__(self, part: Any) -> bool:
        return part in self.real

    def startswith(self, *arguments: Any) -> bool:
        return self.real.startswith(*arguments)

    def endswith(self, *arguments: Any) -> bool:
        return self.real.endswith(*arguments)


class _MaskedObject:
    """Stands for any other object in a message, such as a tool call from a client library."""

    def __init__(self, item: Any, mask: Callable[[str], str]) -> None:
        self._item, self._mask = item, mask

    def __getattr__(self, name: str) -> Any:
        return _masked(getattr(self._item, name), self._mask)

    def __bool__(self) -> bool:
        return bool(self._item)

    def __str__(self) -> str:
        return self._mask(str(self._item))

    def __repr__(self) -> str:
        return self._mask(repr(self._item))
