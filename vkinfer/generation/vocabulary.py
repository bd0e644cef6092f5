"""Between text and tokens, by a model's tokenizer.json."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tokenizers

from vkinfer.core.errors import InputError, ModelError
from vkinfer.generation.folder import Folder

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_FIRST_SAMPLE = 1 << 16
"""Characters. A longer prompt is tokenised in growing parts, so that one far too long is refused quickly."""


class Vocabulary:
    """Ignores any padding and truncation that the file asks for."""

    def __init__(self, folder: Folder) -> None:
        text = folder.text("tokenizer.json")
        if text is None:
            raise ModelError(f"{folder.path} has no tokenizer.json: copy it from the model that was exported")
        try:
            tokenizer: Any = tokenizers.Tokenizer.from_str(text)
            if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and later
                tokenizer.padding = tokenizer.truncation = None
                tokenizer = tokenizer.compile()
            else:
                tokenizer.no_padding()
                tokenizer.no_truncation()
        except Exception as error:  # noqa: BLE001 (the library raises that very class)
            raise ModelError(f"cannot read {folder.path / 'tokenizer.json'}: {error}") from None
        self._tokenizer = tokenizer

    def number_of(self, token: str) -> int | None:
        number: int | None = self._tokenizer.token_to_id(token)
        return number

    def encode(self, text: str, context_length: int | None, *, add_special_tokens: bool) -> list[int]:
        """Return a prompt's tokens, which must leave room in the context for one more."""
        size = _FIRST_SAMPLE
        while True:
            tokens = self._encode(text[:size], add_special_tokens)
            is_whole = size >= len(text)
            if context_length is not None and len(tokens) >= context_length * (1 if is_whole else 2):
                raise InputError(
                    f"the prompt has {'' if is_whole else 'over '}{len(tokens)} tokens, but the model's context length "
                    f"is {context_length}, and that includes the answer"
                )
            if is_whole:
                return tokens
            size *= 4

    def stream(self, tokens: Iterable[int], before: Sequence[int] = ()) -> Iterator[str]:
        """Yield the text that tokens add to those `before`, holding back the bytes of an unfinished character."""
        # How a token reads can depend on the one before it, so the latest piece is decoded again with the next.
        window, told = list(before), len(before)
        shown = self._decode(window)
        for token in tokens:
            window.append(token)
            text = self._decode(window)
            if len(text) > len(shown) and not text.endswith(_INCOMPLETE):
                yield text[len(shown) :]
                window = window[told:]
                told, shown = len(window), self._decode(window)
        if rest := self._decode(window)[len(shown) :]:
            yield rest

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
            return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
        except Exception as error:  # noqa: BLE001
            raise InputError(f"cannot tokenise the prompt: {error}") from None

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))
