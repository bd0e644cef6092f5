"""The GGUF formats whose codes pick rows of a codebook. A block holds 256 values: 8 groups of 4 lanes of 8."""

import functools
import importlib

import numpy as np

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32, INT32
from vkinfer.core.errors import UnsupportedError
from vkinfer.onnx.lowerings.quantized.gguf_blocks import Fields, as_half, field, join, repeat, times
from vkinfer.onnx.lowerings.quantized.packing import bit_fields
from vkinfer.ops import Value

GRID_SHIFT = 0.125


@functools.cache
def _codebook(name: str) -> Value:
    """Return one of the specification's tables, which the onnx package ships."""
    try:
        width, levels, bits, text = importlib.import_module("onnx.reference.ops._gguf_codebooks").CODEBOOKS[name]
    except (ImportError, AttributeError, KeyError):
        raise UnsupportedError(f"the installed onnx package lacks the codebook {name}; upgrade it") from None
    choices = bit_fields(ops.constant(list(bytes.fromhex(text)), INT32), bits, 8 // bits).numpy()
    return ops.constant(np.array(levels)[choices].reshape(-1, width), FLOAT32)


def _rows(name: str, indices: Value) -> Value:
    return ops.reshape(ops.take(_codebook(name), indices), (indices.shape[0], 256))


def _signed(values: Value, sign_bytes: Value) -> Value:
    return ops.where(bit_fields(sign_bytes, 1, 8) > 0, -values, values)


def _with_parity(signs: Value) -> Value:
    """Complete seven sign bits with an eighth that makes their count even."""
    completed = [number | (number.bit_count() % 2) << 7 for number in range(128)]
    return ops.take(ops.constant(completed, INT32), signs)


def _half_steps(scale: Value, steps: Value, unit: float) -> Value:
    return scale * (ops.cast(steps, FLOAT32) + 0.5) * unit


def _signed_by_words(scale: Value, unit: float, values: Value, words: Value) -> Value:
    """Apply each group's word, which holds four lanes of seven sign bits and then the group's scale."""
    signs = _with_parity(bit_fields(words, 7, 4))
    return _signed(times(_half_steps(scale, field(words, 28, 4), unit), values), signs)


def iq2_xxs(block: Fields) -> Value:
    scale, words = block.half(), block.words(16, 4)
    indices = bit_fields(ops.slice_axis(words, 1, 0, None, 2), 8, 4)
    return _signed_by_words(scale, 0.25, _rows("iq2xxs_grid", indices), ops.slice_axis(words, 1, 1, None, 2))


def iq2_xs(block: Fields) -> Value:
    scale, words, steps = block.half(), block.words(32), bit_fields(block.bytes(8), 4, 2)
    values = times(_half_steps(scale, steps, 0.25), _rows("iq2xs_grid", field(words, 0, 9)))
    return _signed(values, _with_parity(field(words, 9, 7)))


def iq2_s(block: Fields) -> Value:
    scale, low, signs = block.half(), block.bytes(32), block.bytes(32)
    high, steps = bit_fields(block.bytes(8), 2, 4), bit_fields(block.bytes(8), 4, 2)
    return _signed(times(_half_steps(scale, steps, 0.25), _rows("iq2s_grid", low + high * 256)), signs)


def iq3_xxs(block: Fields) -> Value:
    scale, indices, words = block.half(), block.bytes(64), block.words(8, 4)
    return _signed_by_words(scale, 0.5, _rows("iq3xxs_grid", indices), words)


def iq3_s(block: Fields) -> Value:
    scale, low, high = block.half(), block.bytes(64), bit_fields(block.bytes(8), 1, 8)
    signs, steps = block.bytes(32), bit_fields(block.bytes(4), 4, 2)
    return _signed(times(times(scale, steps * 2 + 1), _rows("iq3s_grid", low + high * 256)), signs)


def _shifted_ternary(scale: Value, steps: Value, indices: Value, downward: Value) -> Value:
    shifts = GRID_SHIFT - ops.cast(downward, FLOAT32) * (2 * GRID_SHIFT)
    return times(times(scale, steps * 2 + 1), _rows("iq1s_grid", indices) + repeat(shifts, 256))


def iq1_s(block: Fields) -> Value:
    scale, low, words = block.half(), block.bytes(32), block.words(8)
    return _shifted_ternary(scale, field(words, 12, 3), low + bit_fields(words, 3, 4) * 256, field(words, 15, 1))


def iq1_m(block: Fields) -> Value:
    low, nibbles, words = block.bytes(32), bit_fields(block.bytes(16), 4, 2), block.words(4)
    scale = as_half(join(field(words, 12, 4), 4, 4))
    return _shifted_ternary(scale, bit_fields(words, 3, 4), low + field(nibbles, 0, 3) * 256, field(nibbles, 3, 1))
