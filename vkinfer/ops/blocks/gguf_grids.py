"""The GGUF formats whose quantised values are indices into a codebook, which llama.cpp calls a grid.

A block holds 256 weights, in 8 groups of 32. Each index selects a row of 4 or 8 weights from the codebook, which the
caller passes as float32 [entries, width]. Sub-scales of 3 or 4 bits refine the block's float16 scale.
"""

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32, INT32
from vkinfer.ops import Value
from vkinfer.ops.blocks.bit_packing import bit_fields
from vkinfer.ops.blocks.gguf_fields import BlockReader, bit_range, float16_from_bits, join_fields, repeat_to, scale_runs

GRID_SHIFT = 0.125
"""The IQ1 formats add this to the ternary weights of the codebook, or subtract it."""


def _codebook_rows(codebook: Value, indices: Value) -> Value:
    return ops.reshape(ops.take(codebook, indices), (indices.shape[0], 256))


def _apply_signs(values: Value, sign_bytes: Value) -> Value:
    return ops.where(bit_fields(sign_bytes, 1, 8) > 0, -values, values)


def _with_parity(signs: Value) -> Value:
    """Extend seven sign bits by an eighth, chosen so that an even number of them are set."""
    completed = [number | (number.bit_count() % 2) << 7 for number in range(128)]
    return ops.take(ops.constant(completed, INT32), signs)


def _group_scales(scale: Value, sub_scales: Value, unit: float) -> Value:
    return scale * (ops.cast(sub_scales, FLOAT32) + 0.5) * unit


def _apply_scales_and_signs(scale: Value, unit: float, values: Value, words: Value) -> Value:
    """Apply each group's 32-bit word: four sets of seven sign bits, each for eight weights, and then a sub-scale."""
    signs = _with_parity(bit_fields(words, 7, 4))
    return _apply_signs(scale_runs(_group_scales(scale, bit_range(words, 28, 4), unit), values), signs)


def iq2_xxs(block: BlockReader, codebook: Value) -> Value:
    scale, words = block.half(), block.words(16, 4)
    indices = bit_fields(ops.slice_axis(words, 1, 0, None, 2), 8, 4)
    return _apply_scales_and_signs(scale, 0.25, _codebook_rows(codebook, indices), ops.slice_axis(words, 1, 1, None, 2))


def iq2_xs(block: BlockReader, codebook: Value) -> Value:
    scale, words, sub_scales = block.half(), block.words(32), bit_fields(block.bytes(8), 4, 2)
    values = scale_runs(_group_scales(scale, sub_scales, 0.25), _codebook_rows(codebook, bit_range(words, 0, 9)))
    return _apply_signs(values, _with_parity(bit_range(words, 9, 7)))


def iq2_s(block: BlockReader, codebook: Value) -> Value:
    scale, low, signs = block.half(), block.bytes(32), block.bytes(32)
    high, sub_scales = bit_fields(block.bytes(8), 2, 4), bit_fields(block.bytes(8), 4, 2)
    return _apply_signs(
        scale_runs(_group_scales(scale, sub_scales, 0.25), _codebook_rows(codebook, low + high * 256)), signs
    )


def iq3_xxs(block: BlockReader, codebook: Value) -> Value:
    scale, indices, words = block.half(), block.bytes(64), block.words(8, 4)
    return _apply_scales_and_signs(scale, 0.5, _codebook_rows(codebook, indices), words)


def iq3_s(block: BlockReader, codebook: Value) -> Value:
    scale, low, high = block.half(), block.bytes(64), bit_fields(block.bytes(8), 1, 8)
    signs, sub_scales = block.bytes(32), bit_fields(block.bytes(4), 4, 2)
    return _apply_signs(
        scale_runs(scale_runs(scale, sub_scales * 2 + 1), _codebook_rows(codebook, low + high * 256)), signs
    )


def _shifted_ternary(codebook: Value, scale: Value, sub_scales: Value, indices: Value, shift_signs: Value) -> Value:
    shifts = GRID_SHIFT - ops.cast(shift_signs, FLOAT32) * (2 * GRID_SHIFT)
    return scale_runs(scale_runs(scale, sub_scales * 2 + 1), _codebook_rows(codebook, indices) + repeat_to(shifts, 256))


def iq1_s(block: BlockReader, codebook: Value) -> Value:
    scale, low, words = block.half(), block.bytes(32), block.words(8)
    return _shifted_ternary(
        codebook, scale, bit_range(words, 12, 3), low + bit_fields(words, 3, 4) * 256, bit_range(words, 15, 1)
    )


def iq1_m(block: BlockReader, codebook: Value) -> Value:
    low, nibbles, words = block.bytes(32), bit_fields(block.bytes(16), 4, 2), block.words(4)
    scale = float16_from_bits(join_fields(bit_range(words, 12, 4), 4, 4))
    return _shifted_ternary(
        codebook, scale, bit_fields(words, 3, 4), low + bit_range(nibbles, 0, 3) * 256, bit_range(nibbles, 3, 1)
    )
