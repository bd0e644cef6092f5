"""The two 4-bit formats of bitsandbytes, FP4 and NF4.

Each table gives what the sixteen quantised values stand for, as fractions of the largest magnitude in their block.
"""

from collections.abc import Sequence

from vkinfer import ops
from vkinfer.core.dtypes import DType
from vkinfer.ops import Value
from vkinfer.ops.blocks.bit_packing import bit_fields
from vkinfer.ops.blocks.uniform import repeat_per_block

_FP4_MAGNITUDES = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
FP4_LEVELS = (*_FP4_MAGNITUDES, *(-magnitude for magnitude in _FP4_MAGNITUDES))
NF4_LEVELS = (
    *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


def dequantize_4bit(
    packed: Value, absmax: Value, levels: Sequence[float], block_size: int, count: int, dtype: DType
) -> Value:
    """Return a vector of `count` weights, from bytes that hold two each and the largest magnitude of each block."""
    nibbles = bit_fields(ops.reshape(packed, (packed.size, 1)), 4, 2)
    quantized = ops.reshape(ops.flip(nibbles, [1]), (-1,))  # the high half of a byte comes first
    fractions = ops.take(ops.constant(levels, dtype), ops.slice_axis(quantized, 0, 0, count))
    return fractions * repeat_per_block(ops.reshape(absmax, (-1,)), 0, block_size, count)
