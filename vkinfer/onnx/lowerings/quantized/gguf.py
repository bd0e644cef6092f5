"""DequantizePacked: the block formats of GGUF files."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32, INT32, UINT8
from vkinfer.core.errors import ShapeError
from vkinfer.onnx.ir.dtypes import from_onnx
from vkinfer.onnx.ir.registry import lowering
from vkinfer.onnx.lowerings.operands import check_choice
from vkinfer.onnx.lowerings.quantized import gguf_grids
from vkinfer.onnx.lowerings.quantized.gguf_blocks import Fields, field, planes, repeat, times
from vkinfer.onnx.lowerings.quantized.packing import bit_fields
from vkinfer.ops import Value

NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
DOUBLED_FLOAT4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def _look_up(table: Sequence[float], codes: Value) -> Value:
    return ops.take(ops.constant(table, FLOAT32), codes)


def _small_block(block: Fields, *, bits: int, affine: bool) -> Value:
    scale = block.half()
    minimum = block.half() if affine else None
    high = bit_fields(block.bytes(4), 1, 8) * 16 if bits == 5 else 0
    codes = planes(block.bytes(16), 4, 16) + high
    return times(scale, codes - (1 << (bits - 1))) if minimum is None else times(scale, codes) + minimum


def _q8_0(block: Fields) -> Value:
    return times(block.half(), block.signed_bytes(32))


def _q8_1(block: Fields) -> Value:
    scale, _cached_sum = block.half(), block.half()
    return times(scale, block.signed_bytes(32))


def _q8_k(block: Fields) -> Value:
    return times(ops.bitcast(block.words(1, 4), FLOAT32), block.signed_bytes(256))


def _q2_k(block: Fields) -> Value:
    groups, codes = block.bytes(16), planes(block.bytes(64), 2, 32)
    scales, minima = times(block.half(), field(groups, 0, 4)), times(block.half(), field(groups, 4, 4))
    return times(scales, codes) - repeat(minima, 256)


def _q3_k(block: Fields) -> Value:
    codes = planes(block.bytes(32), 1, 32) * 4 + planes(block.bytes(64), 2, 32) - 4
    steps = planes(block.bytes(8), 4, 8) + planes(block.bytes(4), 2, 4) * 16 - 32
    return times(times(block.half(), steps), codes)


def _q4_or_q5_k(block: Fields, *, bits: int) -> Value:
    scale, minimum = block.half(), block.half()
    # Six bits a group. The last four groups keep their top two bits in the spare bits of the first four.
    early_scales, early_minima, late = block.bytes(4), block.bytes(4), block.bytes(4)
    scales, minima = (
        ops.concat([field(early, 0, 6), field(late, start, 4) + field(early, 6, 2) * 16], 1)
        for early, start in ((early_scales, 0), (early_minima, 4))
    )
    high = planes(block.bytes(32), 1, 32) * 16 if bits == 5 else 0
    codes = planes(block.bytes(128), 4, 32) + high
    return times(times(scale, scales), codes) - repeat(times(minimum, minima), 256)


def _q6_k(block: Fields) -> Value:
    codes = planes(block.bytes(128), 4, 64) + planes(block.bytes(64), 2, 32) * 16 - 32
    steps = block.signed_bytes(16)
    return times(times(block.half(), steps), codes)


def _iq4_nl(block: Fields) -> Value:
    return times(block.half(), _look_up(NONLINEAR_LEVELS, planes(block.bytes(16), 4, 16)))


def _iq4_xs(block: Fields) -> Value:
    scale = block.half()
    steps = bit_fields(block.bytes(2), 2, 4) * 16 + bit_fields(block.bytes(4), 4, 2) - 32
    return times(times(scale, steps), _look_up(NONLINEAR_LEVELS, planes(block.bytes(128), 4, 16)))


def _ternary_digits(data: Value, count: int) -> Value:
    """Read each byte as a fraction of 256 in base three: all first digits, then all second ones, and so on."""
    places = ops.constant([[3**place] for place in range(count)], INT32)
    fractions = (ops.unsqueeze(data, [1]) * places) & 255
    return ops.reshape(field(fractions * 3, 8, 2), (data.shape[0], -1))


def _tq1_0(block: Fields) -> Value:
    digits = [_ternary_digits(block.bytes(size), count) for size, count in ((32, 5), (16, 5), (4, 4))]
    return times(block.half(), ops.concat(digits, 1) - 1)


def _tq2_0(block: Fields) -> Value:
    codes = planes(block.bytes(64), 2, 32)
    return times(block.half(), codes - 1)


def _mxfp4(block: Fields) -> Value:
    half_scale = _look_up([2.0 ** (code - 128) for code in range(256)], block.bytes(1))
    return times(half_scale, _look_up(DOUBLED_FLOAT4_LEVELS, planes(block.bytes(16), 4, 16)))


def _nvfp4(block: Fields) -> Value:
    # The scales are float8 without a sign. Their NaN, 0x7F, stands for zero, but 0xFF continues the last binade.
    scales = abs(np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32))
    scales[[0x7F, 0xFF]] = 0, 480
    half_scales = _look_up((scales / 2).tolist(), block.bytes(4))
    return times(half_scales, _look_up(DOUBLED_FLOAT4_LEVELS, planes(block.bytes(32), 4, 8)))


def _q1_0(block: Fields) -> Value:
    return times(block.half(), bit_fields(block.bytes(16), 1, 8) * 2 - 1)


def _q2_0(block: Fields) -> Value:
    return times(block.half(), bit_fields(block.bytes(16), 2, 4) - 1)


@dataclass(frozen=True)
class Format:
    """How many values a block holds, how many bytes it takes, and how to decode it."""

    values: int
    size: int
    decode: Callable[[Fields], Value]


FORMATS = {
    "gguf:q4_0": Format(32, 18, partial(_small_block, bits=4, affine=False)),
    "gguf:q4_1": Format(32, 20, partial(_small_block, bits=4, affine=True)),
    "gguf:q5_0": Format(32, 22, partial(_small_block, bits=5, affine=False)),
    "gguf:q5_1": Format(32, 24, partial(_small_block, bits=5, affine=True)),
    "gguf:q8_0": Format(32, 34, _q8_0),
    "gguf:q8_1": Format(32, 36, _q8_1),
    "gguf:q2_k": Format(256, 84, _q2_k),
    "gguf:q3_k": Format(256, 110, _q3_k),
    "gguf:q4_k": Format(256, 144, partial(_q4_or_q5_k, bits=4)),
    "gguf:q5_k": Format(256, 176, partial(_q4_or_q5_k, bits=5)),
    "gguf:q6_k": Format(256, 210, _q6_k),
    "gguf:q8_k": Format(256, 292, _q8_k),
    "gguf:iq1_s": Format(256, 50, gguf_grids.iq1_s),
    "gguf:iq1_m": Format(256, 56, gguf_grids.iq1_m),
    "gguf:iq2_xxs": Format(256, 66, gguf_grids.iq2_xxs),
    "gguf:iq2_xs": Format(256, 74, gguf_grids.iq2_xs),
    "gguf:iq2_s": Format(256, 82, gguf_grids.iq2_s),
    "gguf:iq3_xxs": Format(256, 98, gguf_grids.iq3_xxs),
    "gguf:iq3_s": Format(256, 110, gguf_grids.iq3_s),
    "gguf:iq4_nl": Format(32, 18, _iq4_nl),
    "gguf:iq4_xs": Format(256, 136, _iq4_xs),
    "gguf:tq1_0": Format(256, 54, _tq1_0),
    "gguf:tq2_0": Format(256, 66, _tq2_0),
    "gguf:mxfp4": Format(32, 17, _mxfp4),
    "gguf:nvfp4": Format(64, 36, _nvfp4),
    "gguf:q1_0": Format(128, 18, _q1_0),
    "gguf:q2_0": Format(64, 18, _q2_0),
}


@lowering("DequantizePacked")
def dequantize_packed(x: Value, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> Value:
    check_choice("format", format, FORMATS)
    layout = FORMATS[format]
    if not shape or min(shape) < 0 or shape[-1] % layout.values:
        raise ShapeError(f"shape {list(shape)} must end in whole {format} blocks of {layout.values} values")
    blocks = math.prod(shape) // layout.values
    if x.dtype != UINT8 or x.shape != (blocks * layout.size,):
        raise ShapeError(f"shape {list(shape)} takes {blocks * layout.size} bytes, not {x.dtype}{list(x.shape)}")
    if blocks == 0:
        return ops.full(shape, 0, from_onnx(output_dtype))
    values = layout.decode(Fields(ops.reshape(x, (blocks, layout.size))))
    return ops.cast(ops.reshape(values, shape), from_onnx(output_dtype))
