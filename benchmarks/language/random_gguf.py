"""Writes GGUF files of Llama's shapes, with random weights in the formats that llama.cpp's quantiser would choose."""

import math
from collections.abc import Iterator
from functools import cache
from itertools import chain, islice, product
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from benchmarks.cases import Array
from benchmarks.export import atomically

QUANTIZATIONS = ("Q4_0", "Q4_K_M")
CONTEXT = 1 << 17
_DISTINCT_BLOCKS = 100_003
"""A matrix repeats this many blocks. It is a prime, so that its rows differ."""
_LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"


class Shape(NamedTuple):
    layers: int
    hidden: int
    inner: int
    heads: int
    key_heads: int
    vocabulary: int
    tied: bool


SHAPES = {
    "1B": Shape(16, 2048, 8192, 32, 8, 128256, tied=True),
    "8B": Shape(32, 4096, 14336, 32, 8, 128256, tied=False),
    "toy": Shape(2, 256, 512, 4, 2, 3000, tied=True),
}


def matrices(shape: Shape, quantization: str) -> Iterator[tuple[str, str, int, int]]:
    """Yield each matrix's name, its format, its outputs and its inputs."""
    usual, hidden = quantization.removesuffix("_M"), shape.hidden
    keys = hidden // shape.heads * shape.key_heads
    yield "token_embd", "Q6_K" if shape.tied else usual, shape.vocabulary, hidden
    if not shape.tied:
        yield "output", "Q6_K", shape.vocabulary, hidden
    for layer in range(shape.layers):
        # Q4_K_M spends more bits on the first and last eighth of the layers, and on every third of the others.
        eighth = shape.layers // 8
        favoured = not eighth <= layer < 7 * shape.layers // 8 or (layer - eighth) % 3 == 2
        finer = "Q6_K" if favoured and quantization == "Q4_K_M" else usual
        yield f"blk.{layer}.attn_q", usual, hidden, hidden
        yield f"blk.{layer}.attn_k", usual, keys, hidden
        yield f"blk.{layer}.attn_v", finer, keys, hidden
        yield f"blk.{layer}.attn_output", usual, hidden, hidden
        yield f"blk.{layer}.ffn_gate", usual, shape.inner, hidden
        yield f"blk.{layer}.ffn_up", usual, shape.inner, hidden
        yield f"blk.{layer}.ffn_down", finer, hidden, shape.inner


@cache
def _blocks(kind: str, inputs: int) -> Array:
    """Return blocks, as bytes, whose weights have a mean of zero and keep the variance of what they multiply."""
    random = np.random.default_rng(inputs)
    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks: Array = random.integers(256, size=(_DISTINCT_BLOCKS, block_bytes)).astype(np.uint8)
    signs = random.choice([-1, 1], (_DISTINCT_BLOCKS, 1))

    def steps(deviation: float, times: float = 1) -> Array:
        return np.asarray(signs * times / (deviation * math.sqrt(inputs)), np.float16).view(np.uint8)

    if kind == "Q4_0":
        blocks[:, :2] = steps(4.6)
    elif kind == "Q6_K":
        blocks[:, -2:] = steps(18.5 * 74)
    else:
        # Each group's minimum counts as much as its scale.
        blocks[:, 8:12], blocks[:, 12:16] = blocks[:, 4:8], blocks[:, 12:16] % 16 * 17
        blocks[:, :2], blocks[:, 2:4] = steps(4.6 * 36.5), steps(4.6 * 36.5, 7.5)
    return blocks


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """Add a byte-level BPE with about as many merges as Llama 3 has, since reading those is part of a start."""
    lengths = chain(product(_LETTERS, repeat=2), product(_LETTERS, repeat=3))
    words = ["".join(letters) for letters in islice(lengths, size - 258)]
    # A printable byte stands for itself, and the 68 others for the code points from 256 on.
    single = map(chr, [*range(33, 127), *range(161, 173), *range(174, 256 + 68)])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list([*single, *words, "<|begin_of_text|>", "<|end_of_text|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * (size - 2) + [gguf.TokenType.CONTROL] * 2)
    writer.add_token_merges([f"{word[:cut]} {word[cut:]}" for word in words for cut in range(1, len(word))])
    writer.add_bos_token_id(size - 2)
    writer.add_eos_token_id(size - 1)


def write(path: Path, shape: Shape, quantization: str) -> None:
    with atomically(path) as partial:
        writer = gguf.GGUFWriter(partial, "llama")
        writer.add_context_length(CONTEXT)
        writer.add_embedding_length(shape.hidden)
        writer.add_block_count(shape.layers)
        writer.add_feed_forward_length(shape.inner)
        writer.add_head_count(shape.heads)
        writer.add_head_count_kv(shape.key_heads)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_rope_freq_base(5e5)
        _add_vocabulary(writer, shape.vocabulary)
        norms = [f"blk.{layer}.{role}" for layer in range(shape.layers) for role in ("attn_norm", "ffn_norm")]
        for name in ["output_norm", *norms]:
            writer.add_tensor(f"{name}.weight", np.ones(shape.hidden, np.float32))
        made: dict[tuple[str, int, int], Array] = {}
        for name, kind, outputs, inputs in matrices(shape, quantization):
            code, blocks = gguf.GGMLQuantizationType[kind], _blocks(kind, inputs)
            if (kind, outputs, inputs) not in made:
                row_bytes = inputs // gguf.GGML_QUANT_SIZES[code][0] * blocks.shape[1]
                made[kind, outputs, inputs] = np.resize(blocks, (outputs, row_bytes))
            writer.add_tensor(f"{name}.weight", made[kind, outputs, inputs], raw_dtype=code)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
