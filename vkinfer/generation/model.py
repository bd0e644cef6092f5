"""`generate`, and the `LanguageModel` that it runs."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

from vkinfer import gpu
from vkinfer.core.arguments import Precision, check_integer, chosen_precision
from vkinfer.core.errors import InputError, ModelError, UnsupportedError
from vkinfer.core.workers import Workers
from vkinfer.generation.checkpoints.matrices import Quantization, check_quantization
from vkinfer.generation.loading import open_folder
from vkinfer.generation.options import (
    Prompt,
    check_flag,
    prompt_of,
    recommended_sampling,
    sampling_of,
    stops_of,
    template_arguments_of,
)
from vkinfer.generation.stream import Generation

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from typing_extensions import Self

    from vkinfer.generation.constraint import Grammars

MAX_TOKENS = 256


class LanguageModel:
    """A decoder and its tokenizer, kept loaded for any number of calls to `generate`, from any threads.

    `path` is a name on the Hugging Face hub, or a folder or file that holds safetensors, GGUF or ONNX. `quantize`
    quantises safetensors while loading them. `device` and `precision` are those of `InferenceSession`.

    At most `max_batch` generations run at once, and the others queue. `max_cache_tokens` limits the KV cache, and so
    also the context length.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        device: gpu.Selector = None,
        precision: Precision | None = None,
        quantize: Quantization | None = None,
        max_batch: int | None = None,
        max_cache_tokens: int | None = None,
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"a language model is a name or a path, not a {type(path).__name__}")
        precision = chosen_precision(precision)
        max_batch = None if max_batch is None else check_integer("max_batch", max_batch)
        max_cache_tokens = None if max_cache_tokens is None else check_integer("max_cache_tokens", max_cache_tokens, 2)
        check_quantization(quantize)
        try:
            from vkinfer.generation.chat import Chat
            from vkinfer.generation.markers import Markers
            from vkinfer.generation.vocabulary import Vocabulary
        except ModuleNotFoundError as error:
            raise UnsupportedError(f'generating text needs {error.name}: pip install "vkinfer[text]"') from None
        finish_opening = cache(gpu.start_opening(device))
        folder = open_folder(path, quantize, finish_opening)
        # A large tokenizer takes half a second to build, which is also what importing the compiler takes.
        with Workers(1, "vkinfer-tokenizer") as pool:
            vocabulary = pool.submit(Vocabulary, folder)
            from vkinfer.generation.loading import decoders

            decoder = decoders.load_decoder(folder, precision, quantize)
        self._vocabulary, self._chat = vocabulary.result(), Chat(folder)
        self.context_length = min(filter(None, [folder.context_length, max_cache_tokens]), default=None)
        """The most tokens in a prompt and its answer together, or None if nothing states a limit."""
        self._vocabulary_size = folder.vocabulary_size
        self._settings = folder.settings("generation_config.json") or folder.settings("genai_config.json").get("search")
        self._stop_tokens = folder.stop_tokens
        if (end := self._vocabulary.token_id(self._chat.special_tokens.get("eos_token", ""))) is not None:
            self._stop_tokens.add(end)
        self._markers = Markers(self._chat, *self._vocabulary.added_tokens(self._stop_tokens))
        self._start_tokens = folder.start_tokens if decoders.has_encoder(decoder) else []
        decoders.check_fits(decoder, finish_opening())
        self._driver = decoders.driver_of(decoder, finish_opening(), precision, max_batch, max_cache_tokens)

    @property
    def has_chat_template(self) -> bool:
        return self._chat.has_template

    @property
    def recommended_sampling(self) -> dict[str, Any]:
        """The arguments of `generate` that the model's files recommend. `generate` does not apply them by itself."""
        return recommended_sampling(self._settings)

    def encode(
        self,
        prompt: Prompt,
        *,
        raw: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        thinking: bool | None = None,
        template_arguments: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """Return the tokens that `generate` gives the model for a prompt."""
        return self._encode(prompt_of(prompt, raw), raw, template_arguments_of(tools, thinking, template_arguments))[0]

    def decode(self, tokens: Iterable[int]) -> str:
        """Return the text of tokens, with that of special tokens."""
        ids = [check_integer("a token id", token, 0) for token in tokens]
        self._check_ids(ids)
        return self._vocabulary.decode(ids, special=True)

    def clear_cache(self) -> None:
        """Free the KV cache, which keeps what earlier calls have read."""
        self._driver.clear()

    def close(self) -> None:
        """Release the weights, the plans and the KV cache. The model cannot generate afterwards."""
        self._driver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _token_count(self) -> int:
        return self._vocabulary_size or self._vocabulary.size

    def _check_ids(self, tokens: Sequence[int]) -> None:
        if max(tokens, default=0) >= self._token_count:
            raise InputError(f"there is no token {max(tokens)}: the model has {self._token_count}")

    def _encode(self, prompt: str | list[Any], raw: bool, arguments: Mapping[str, Any]) -> tuple[list[int], bool]:
        """Return a checked prompt's tokens, and whether they are continued as they are, without the chat template."""
        context = self.context_length
        is_plain = (raw or not self.has_chat_template) if isinstance(prompt, str) else isinstance(prompt[0], int)
        if is_plain and arguments:
            raise InputError(f"{min(arguments)} is for the chat template, which this prompt does not go through")
        if not is_plain:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            pieces = self._markers.split(messages, arguments) if prompt else [""]
            tokens = self._vocabulary.encode_chat(pieces, self._markers.tokens, context)
        elif isinstance(prompt, str):
            tokens = self._vocabulary.encode(prompt, context, add_special_tokens=True)
        else:
            tokens = prompt
            self._check_ids(tokens)
            if context is not None and len(tokens) >= context:
                raise InputError(
                    f"the prompt has {len(tokens)} tokens, but the model's context length is {context}, "
                    "and that includes the answer"
                )
        if not tokens or (prompt == "" and self._start_tokens):
            raise InputError("the prompt is empty")
        if self._vocabulary_size is not None and max(tokens) >= self._vocabulary_size:
            raise ModelError(f"the tokenizer gives token {max(tokens)}, but the model has {self._vocabulary_size}")
        return tokens, is_plain

    @cached_property
    def _grammars(self) -> Grammars:
        try:
            from vkinfer.generation.constraint import Grammars
        except ModuleNotFoundError as error:
            raise UnsupportedError(f'json_schema needs {error.name}: pip install "vkinfer[text]"') from None
        return Grammars(self._vocabulary.json, max(self._token_count, self._vocabulary.size), self._stop_tokens)


def generate(
    model: LanguageModel | str | os.PathLike[str],
    prompt: Prompt,
    *,
    max_tokens: int = MAX_TOKENS,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    seed: int | None = None,
    repetition_penalty: float = 1,
    presence_penalty: float = 0,
    frequency_penalty: float = 0,
    stop: str | Sequence[str] | None = None,
    logprobs: int | None = None,
    json_schema: Mapping[str, Any] | None = None,
    raw: bool = False,
    tools: Sequence[Mapping[str, Any]] | None = None,
    thinking: bool | None = None,
    template_arguments: Mapping[str, Any] | None = None,
    reuse_cache: bool | None = None,
) -> Generation:
    """Return an iterator of the text that follows a prompt. `model` is a `LanguageModel`, or what to load one from.

    The prompt is text, a list of messages, or a list of token ids. If the model has a chat template, text is sent as a
    user's message unless `raw` is set. The text of a special token inside a message is treated as ordinary text.
    Decoding is greedy, unless `temperature`, `top_k`, `top_p` or `min_p` asks for sampling.

    Generations of one `LanguageModel` run together, and reuse the keys and values of prefixes that it has read. One
    with a `seed` reads its whole prompt unless `reuse_cache` is set, so that it rounds in the same way each time.
    """
    checked, arguments = prompt_of(prompt, raw), template_arguments_of(tools, thinking, template_arguments)
    max_tokens, stops = check_integer("max_tokens", max_tokens, 1), stops_of(stop)
    penalties = repetition_penalty, presence_penalty, frequency_penalty
    sampling = sampling_of(temperature, top_k, top_p, min_p, seed, *penalties, logprobs)
    reuse = seed is None if reuse_cache is None else reuse_cache
    check_flag("reuse_cache", reuse)
    if not (json_schema is None or isinstance(json_schema, Mapping)):
        raise InputError(f"json_schema must be a dictionary, not a {type(json_schema).__name__}")

    loaded = model if isinstance(model, LanguageModel) else LanguageModel(model)
    given, is_plain = loaded._encode(checked, raw, arguments)
    tokens, source = (loaded._start_tokens, given) if loaded._start_tokens else (given, [])
    continuation = loaded._driver.continuation(
        tokens,
        max_tokens if loaded.context_length is None else min(max_tokens, loaded.context_length - len(tokens)),
        sampling._replace(vocabulary_size=loaded._token_count) if sampling.penalises else sampling,
        stop_tokens=loaded._stop_tokens,
        constraint=None if json_schema is None else loaded._grammars.for_schema(dict(json_schema)),
        reuse=reuse,
        source=source,
    )
    to_text = partial(loaded._vocabulary.stream, before=tokens if is_plain and not source else ())
    return Generation(continuation, to_text, len(given), stops)
