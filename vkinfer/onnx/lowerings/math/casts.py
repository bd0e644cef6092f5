"""Conversions between element types."""

import ml_dtypes
import numpy as np

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32, INT32, STRING, UINT8, DType, is_float
from vkinfer.core.errors import ShapeError
from vkinfer.onnx.ir.dtypes import bit_width, from_onnx
from vkinfer.onnx.ir.registry import lowering
from vkinfer.onnx.lowerings.data.strings import from_strings, to_strings
from vkinfer.onnx.lowerings.operands import check_choice
from vkinfer.ops import Value

EXPONENT_ONLY: DType = np.dtype(ml_dtypes.float8_e8m0fnu)

MANTISSA_BITS = 23
FLOAT32_INFINITY = 0xFF << MANTISSA_BITS
EXPONENT_ONLY_NAN = 0xFF


def convert(x: Value, dtype: DType, *, saturate: int = 1, round_mode: str = "up") -> Value:
    """Convert by the rules of Cast."""
    if x.dtype == dtype:
        return x
    if STRING in (x.dtype, dtype):
        return to_strings(x) if dtype == STRING else convert(from_strings(x, dtype), dtype, saturate=saturate)
    if dtype == EXPONENT_ONLY:
        return _to_exponent(ops.cast(x, FLOAT32), saturate, round_mode)
    if is_float(dtype) and dtype.itemsize == 1:
        x = ops.widen(x) if is_float(x.dtype) else ops.cast(x, FLOAT32)
        if saturate:
            greatest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
            x = ops.clip(x, -greatest, greatest)
    elif is_float(x.dtype) and bit_width(dtype) < 8:
        # The specification does not define the result for floats outside a 2- or 4-bit integer's range. Here they wrap,
        # as wider integers do. Casting through int32 gives constants the same result, whatever ml_dtypes would do.
        x = ops.cast(x, INT32)
    return ops.cast(x, dtype)


def _to_exponent(x: Value, saturate: int, round_mode: str) -> Value:
    """Round to a power of two. This works on the bits, as the smallest result is subnormal and GPUs flush those."""
    check_choice("round_mode", round_mode, ("up", "down", "nearest"))
    one = 1 << MANTISSA_BITS
    least, greatest = one // 2, FLOAT32_INFINITY - one
    bits = ops.bitcast(x, INT32) & 0x7FFFFFFF
    inside = ops.clip(bits, least, greatest)
    # Among subnormals the bits grow half as fast, so the span from 2**-127 to 2**-126 is stretched to a whole step.
    position = ops.where(inside < one, (inside - least) * 2, inside)
    carry = {"up": one - 1, "down": 0, "nearest": one // 2}[round_mode]
    exponent = ops.elementwise("shift_right", position + carry, MANTISSA_BITS)
    invalid = bits > FLOAT32_INFINITY if saturate else ~ops.equal(bits, inside)
    return ops.bitcast(ops.cast(ops.where(invalid, EXPONENT_ONLY_NAN, exponent), UINT8), EXPONENT_ONLY)


@lowering("Cast", since=6)
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return convert(x, from_onnx(to), saturate=saturate, round_mode=round_mode)


@lowering("CastLike")
def cast_like(x: Value, target: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return convert(x, target.dtype, saturate=saturate, round_mode=round_mode)


@lowering("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    dtype = from_onnx(to)
    if STRING in (x.dtype, dtype) or bit_width(x.dtype) != bit_width(dtype):
        raise ShapeError(f"cannot read the bits of {x.dtype} as {dtype}: both must be numbers of one width")
    return ops.bitcast(x, dtype)
