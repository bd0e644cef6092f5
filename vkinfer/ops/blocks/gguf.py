"""Decodes the block formats of GGUF files. `BLOCK_FORMATS` lists them by ggml's type names, in lower case.

Each decoder reads a block's fields in the order in which they are stored, so the order of its reads matters.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32, INT32
from vkinfer.ops import Value
from vkinfer.ops.blocks import gguf_grids
from vkinfer.ops.blocks.bit_packing import bit_fields
from vkinfer.ops.blocks.gguf_fields import BlockReader, bit_range, repeat_to, scale_runs, unpack_planes

NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
DOUBLED_FLOAT4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def _look_up(table: Sequence[float], quantized: Value) -> Value:
    return ops.take(ops.constant(table, FLOAT32), quantized)


def _q4_or_q5(block: BlockReader, *, bits: int, affine: bool) -> Value:
    scale = block.half()
    minimum = block.half() if affine else None
    high = bit_fields(block.bytes(4), 1, 8) * 16 if bits == 5 else 0
    quantized = unpack_planes(block.bytes(16), 4, 16) + high
    return (
        scale_runs(scale, quantized - (1 << (bits - 1))) if minimum is None else scale_runs(scale, quantized) + minimum
    )


def _q8_0(block: BlockReader) -> Value:
    return scale_runs(block.half(), block.signed_bytes(32))


def _q8_1(block: BlockReader) -> Value:
    scale, _cached_sum = block.half(), block.half()
    return scale_runs(scale, block.signed_bytes(32))


def _q8_k(block: BlockReader) -> Value:
    return scale_runs(ops.bitcast(block.words(1, 4), FLOAT32), block.signed_bytes(256))


def _q2_k(block: BlockReader) -> Value:
    groups, quantized = block.bytes(16), unpack_planes(block.bytes(64), 2, 32)
    scales, minima = (
        scale_runs(block.half(), bit_range(groups, 0, 4)),
        scale_runs(block.half(), bit_range(groups, 4, 4)),
    )
    return scale_runs(scales, quantized) - repeat_to(minima, 256)


def _q3_k(block: BlockReader) -> Value:
    quantized = unpack_planes(block.bytes(32), 1, 32) * 4 + unpack_planes(block.bytes(64), 2, 32) - 4
    sub_scales = unpack_planes(block.bytes(8), 4, 8) + unpack_planes(block.bytes(4), 2, 4) * 16 - 32
    return scale_runs(scale_runs(block.half(), sub_scales), quantized)


def _q4_or_q5_k(block: BlockReader, *, bits: int) -> Value:
    scale, minimum = block.half(), block.half()
    # Each of the eight groups has a 6-bit scale and minimum. The last four groups store the top two bits of each
    # in the spare bits of the first four groups' bytes.
    early_scales, early_minima, late = block.bytes(4), block.bytes(4), block.bytes(4)
    scales, minima = (
        ops.concat([bit_range(early, 0, 6), bit_range(late, start, 4) + bit_range(early, 6, 2) * 16], 1)
        for early, start in ((early_scales, 0), (early_minima, 4))
    )
    high = unpack_planes(block.bytes(32), 1, 32) * 16 if bits == 5 else 0
    quantized = unpack_planes(block.bytes(128), 4, 32) + high
    return scale_runs(scale_runs(scale, scales), quantized) - repeat_to(scale_runs(minimum, minima), 256)


def _q6_k(block: BlockReader) -> Value:
    quantized = unpack_planes(block.bytes(128), 4, 64) + unpack_planes(block.bytes(64), 2, 32) * 16 - 32
    sub_scales = block.signed_bytes(16)
    return scale_runs(scale_runs(block.half(), sub_scales), quantized)


def _iq4_nl(block: BlockReader) -> Value:
    return scale_runs(block.half(), _look_up(NONLINEAR_LEVELS, unpack_planes(block.bytes(16), 4, 16)))


def _iq4_xs(block: BlockReader) -> Value:
    scale = block.half()
    sub_scales = bit_fields(block.bytes(2), 2, 4) * 16 + bit_fields(block.bytes(4), 4, 2) - 32
    return scale_runs(scale_runs(scale, sub_scales), _look_up(NONLINEAR_LEVELS, unpack_planes(block.bytes(128), 4, 16)))


def _ternary_digits(data: Value, count: int) -> Value:
    """Return `count` base-3 digits of each `byte / 256`: the first digit of all bytes, then the second, and so on."""
    powers = ops.constant([[3**exponent] for exponent in range(count)], INT32)
    fractions = (ops.unsqueeze(data, [1]) * powers) & 255
    return ops.reshape(bit_range(fractions * 3, 8, 2), (data.shape[0], -1))


def _tq1_0(block: BlockReader) -> Value:
    digits = [_ternary_digits(block.bytes(size), count) for size, count in ((32, 5), (16, 5), (4, 4))]
    return scale_runs(block.half(), ops.concat(digits, 1) - 1)


def _tq2_0(block: BlockReader) -> Value:
    quantized = unpack_planes(block.bytes(64), 2, 32)
    return scale_runs(block.half(), quantized - 1)


def _mxfp4(block: BlockReader) -> Value:
    half_scale = _look_up([2.0 ** (exponent - 128) for exponent in range(256)], block.bytes(1))
    return scale_runs(half_scale, _look_up(DOUBLED_FLOAT4_LEVELS, unpack_planes(block.bytes(16), 4, 16)))


def _nvfp4(block: BlockReader) -> Value:
    # The scales are float8 E4M3 with the sign ignored. Of its two NaN, 0x7F stands for zero and 0xFF for 480.
    scales = abs(np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32))
    scales[[0x7F, 0xFF]] = 0, 480
    half_scales = _look_up((scales / 2).tolist(), block.bytes(4))
    return scale_runs(half_scales, _look_up(DOUBLED_FLOAT4_LEVELS, unpack_planes(block.bytes(32), 4, 8)))


def _q1_0(block: BlockReader) -> Value:
    return scale_runs(block.half(), bit_fields(block.bytes(16), 1, 8) * 2 - 1)


def _q2_0(block: BlockReader) -> Value:
    return scale_runs(block.half(), bit_fields(block.bytes(16), 2, 4) - 1)


@dataclass(frozen=True)
class BlockFormat:
    """One of GGUF's quantisation types."""

    values: int
    """The number of weights in a block."""
    size: int
    """The number of bytes in a block."""
    decode: Callable[..., Value]
    """Takes a `BlockReader`, and then the codebook if the format has one."""
    codebook: str | None = None
    """The name that ggml gives the format's codebook. The caller of `dequantize` supplies the table."""

    def dequantize(self, blocks: Value, codebook: Value | None = None) -> Value:
        """Turn uint8 [blocks, size] into float32 [blocks, values]. A `codebook` is float32 [entries, width]."""
        if self.codebook is None:
            return self.decode(BlockReader(blocks))
        if codebook is None:
            raise ValueError(f"this format needs the codebook {self.codebook}")
        return self.decode(BlockReader(blocks), codebook)


BLOCK_FORMATS = {
    "q4_0": BlockFormat(32, 18, partial(_q4_or_q5, bits=4, affine=False)),
    "q4_1": BlockFormat(32, 20, partial(_q4_or_q5, bits=4, affine=True)),
    "q5_0": BlockFormat(32, 22, partial(_q4_or_q5, bits=5, affine=False)),
    "q5_1": BlockFormat(32, 24, partial(_q4_or_q5, bits=5, affine=True)),
    "q8_0": BlockFormat(32, 34, _q8_0),
    "q8_1": BlockFormat(32, 36, _q8_1),
    "q2_k": BlockFormat(256, 84, _q2_k),
    "q3_k": BlockFormat(256, 110, _q3_k),
    "q4_k": BlockFormat(256, 144, partial(_q4_or_q5_k, bits=4)),
    "q5_k": BlockFormat(256, 176, partial(_q4_or_q5_k, bits=5)),
    "q6_k": BlockFormat(256, 210, _q6_k),
    "q8_k": BlockFormat(256, 292, _q8_k),
    "iq1_s": BlockFormat(256, 50, gguf_grids.iq1_s, "iq1s_grid"),
    "iq1_m": BlockFormat(256, 56, gguf_grids.iq1_m, "iq1s_grid"),
    "iq2_xxs": BlockFormat(256, 66, gguf_grids.iq2_xxs, "iq2xxs_grid"),
    "iq2_xs": BlockFormat(256, 74, gguf_grids.iq2_xs, "iq2xs_grid"),
    "iq2_s": BlockFormat(256, 82, gguf_grids.iq2_s, "iq2s_grid"),
    "iq3_xxs": BlockFormat(256, 98, gguf_grids.iq3_xxs, "iq3xxs_grid"),
    "iq3_s": BlockFormat(256, 110, gguf_grids.iq3_s, "iq3s_grid"),
    "iq4_nl": BlockFormat(32, 18, _iq4_nl),
    "iq4_xs": BlockFormat(256, 136, _iq4_xs),
    "tq1_0": BlockFormat(256, 54, _tq1_0),
    "tq2_0": BlockFormat(256, 66, _tq2_0),
    "mxfp4": BlockFormat(32, 17, _mxfp4),
    "nvfp4": BlockFormat(64, 36, _nvfp4),
    "q1_0": BlockFormat(128, 18, _q1_0),
    "q2_0": BlockFormat(64, 18, _q2_0),
}
